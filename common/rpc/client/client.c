/* Every call is a stream here: a unary call is one whose request and reply go in a single batch.
 * The caller's thread starts each batch and waits for it, on a queue of the stream's own. */
#include "common/rpc/client.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "common/rpc/client/connection.h"
#include "common/rpc/client/diagnosis.h"
#include "common/rpc/status.h"
#include "common/signals.h"
#include "common/units.h"

/* How long a cancelled call's events are waited for. */
#define CANCEL_WAIT (20 * MILLISECOND)

/* A deadline that has passed. 0 would be none. */
#define DO_NOT_WAIT 1

struct rpc_channel {
    const struct rpc_peer *peer;
    bool may_send_token;
    pthread_mutex_t lock;
    struct client_connection *current; /* Under the lock. NULL until a call needs one. */
};

/* The batches that a stream can have under way. The address of each one's flag is its tag. */
enum batch { BATCH_SEND, BATCH_RECEIVE, BATCH_STATUS, BATCH_COUNT };

struct rpc_stream {
    struct rpc_channel *channel;
    struct client_connection *connection;
    grpc_completion_queue *queue;
    const char *path;
    const void *request; /* Needed until the call starts. */
    bool has_one_reply;
    grpc_call *call; /* NULL while the server's name is being looked up. */
    bool is_pending[BATCH_COUNT];
    bool is_reused, is_half_closed, has_timed_out;
    bool is_left_behind; /* The server has moved away from its connection's address. */
    bool was_given_up;   /* A wait has ended for its attempt's flag. */
    uint64_t heard_at;   /* When a batch last ended, or else when it began. */
    uint64_t patience;   /* How long one step may take. */
    uint64_t deadline;   /* A unary call's; a stream has none. */

    struct rpc_buffer outgoing, incoming;
    struct rpc_attempt *attempt;   /* Or NULL. */
    grpc_metadata sent_headers[3]; /* The token, the session and the mark of a part, if any. */
    size_t sent_header_count;
    grpc_metadata_array headers, trailers;
    grpc_status_code code;
    grpc_slice text;
    SLIST_ENTRY(rpc_stream) in_abandoned;
};

/* A send to a stopped peer with a full socket does not end when it is cancelled. Such a stream is
 * left here until the peer runs again or dies. */
static SLIST_HEAD(, rpc_stream) abandoned;
static pthread_mutex_t abandoned_lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- The process ---- */

static bool is_forked;

static void note_fork(void)
{
    is_forked = true;
}

static void start_grpc(void)
{
    if (IS_NEWER_GRPC)
        silence_grpc_log();
    sigset_t previous = signals_block_all();
    grpc_init();
    signals_restore(&previous);
    pthread_atfork(NULL, NULL, note_fork);
}

bool rpc_is_forked(void)
{
    return is_forked;
}

gpupool_error *rpc_enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (is_forked)
        return error_new(STATUS_FORKED, "this process was forked after gpupool had connected; "
                                        "fork before connecting, or spawn a new program");
    pthread_once(&once, start_grpc);
    return NULL;
}

/* ---- Freeing a stream ---- */

/* False if the batch failed, or is still pending at the deadline. */
static bool pluck(struct rpc_stream *stream, enum batch batch, uint64_t deadline)
{
    if (!stream->is_pending[batch])
        return true;
    grpc_event event = grpc_completion_queue_pluck(stream->queue, &stream->is_pending[batch],
                                                   grpc_time(deadline), NULL);
    stream->is_pending[batch] = event.type != GRPC_OP_COMPLETE;
    return event.type == GRPC_OP_COMPLETE && event.success;
}

/* False, and nothing is freed, if a batch is still pending at the deadline. */
static bool try_to_free(struct rpc_stream *stream, uint64_t deadline)
{
    for (int batch = 0; batch < BATCH_COUNT; batch++) {
        (void)pluck(stream, (enum batch)batch, deadline);
        if (stream->is_pending[batch])
            return false;
    }
    rpc_buffer_clear(&stream->outgoing);
    rpc_buffer_clear(&stream->incoming);
    grpc_metadata_array_destroy(&stream->headers);
    grpc_metadata_array_destroy(&stream->trailers);
    grpc_slice_unref(stream->text);
    for (size_t i = 0; i < stream->sent_header_count; i++)
        grpc_slice_unref(stream->sent_headers[i].value);
    if (stream->call)
        grpc_call_unref(stream->call);
    client_connection_give_queue(stream->connection, stream->queue);
    client_connection_unref(stream->connection);
    free(stream);
    return true;
}

static void reap_abandoned(void)
{
    pthread_mutex_lock(&abandoned_lock);
    for (struct rpc_stream **link = &SLIST_FIRST(&abandoned); *link;) {
        struct rpc_stream *next = SLIST_NEXT(*link, in_abandoned);
        if (try_to_free(*link, DO_NOT_WAIT))
            *link = next;
        else
            link = &SLIST_NEXT(*link, in_abandoned);
    }
    pthread_mutex_unlock(&abandoned_lock);
}

void rpc_stream_cancel(struct rpc_stream *stream)
{
    if (stream->is_pending[BATCH_STATUS] || stream->is_pending[BATCH_SEND])
        grpc_call_cancel(stream->call, NULL);
    if (try_to_free(stream, monotonic_ns() + CANCEL_WAIT))
        return;
    pthread_mutex_lock(&abandoned_lock);
    SLIST_INSERT_HEAD(&abandoned, stream, in_abandoned);
    pthread_mutex_unlock(&abandoned_lock);
}

/* ---- Channels ---- */

gpupool_error *rpc_channel_new(const struct rpc_peer *peer, struct rpc_channel **out)
{
    struct rpc_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return error_no_memory();
    channel->peer = peer;
    channel->may_send_token = may_send_token_to(peer);
    pthread_mutex_init(&channel->lock, NULL);
    *out = channel;
    return NULL;
}

void rpc_channel_hang_up(struct rpc_channel *channel)
{
    pthread_mutex_lock(&channel->lock);
    struct client_connection *connection = channel->current;
    channel->current = NULL;
    pthread_mutex_unlock(&channel->lock);
    client_connection_unref(connection);
}

void rpc_channel_free(struct rpc_channel *channel)
{
    if (!channel)
        return;
    reap_abandoned();
    client_connection_unref(channel->current);
    pthread_mutex_destroy(&channel->lock);
    free(channel);
}

/* Later calls make a new connection, unless another thread has made one already. */
static void drop_connection(struct rpc_channel *channel, struct client_connection *connection)
{
    pthread_mutex_lock(&channel->lock);
    bool is_current = channel->current == connection;
    if (is_current)
        channel->current = NULL;
    pthread_mutex_unlock(&channel->lock);
    if (is_current)
        client_connection_unref(connection);
}

/* ---- Starting a stream ---- */

static struct rpc_stream *stream_new(struct rpc_channel *channel, const char *path,
                                     uint64_t patience, uint64_t deadline)
{
    struct rpc_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return NULL;
    *stream = (struct rpc_stream){.channel = channel,
                                  .heard_at = monotonic_ns(),
                                  .patience = patience,
                                  .deadline = deadline,
                                  .text = grpc_empty_slice()};

    pthread_mutex_lock(&channel->lock);
    struct client_connection *left_behind = NULL;
    if (channel->current && channel->current->address != channel->peer->address) {
        left_behind = channel->current;
        channel->current = NULL;
    }
    stream->is_reused = channel->current != NULL;
    if (!channel->current)
        channel->current = client_connection_new(channel->peer);
    stream->connection = channel->current;
    if (stream->connection) {
        stream->connection->references++;
        stream->connection->is_shared = stream->is_reused;
    }
    pthread_mutex_unlock(&channel->lock);
    client_connection_unref(left_behind);
    if (!stream->connection) {
        free(stream);
        return NULL;
    }
    if (!stream->is_reused)
        reap_abandoned();

    /* A queue of its own, since gRPC lets only a few threads pluck one. The deadline is kept by
     * whoever waits, who then cancels; gRPC's would cost a timer on each side of every call. */
    stream->queue = client_connection_take_queue(stream->connection);
    stream->path = path;
    return stream;
}

static void start(struct rpc_stream *stream, enum batch batch, const grpc_op *ops, size_t count)
{
    INVARIANT(stream->call && !stream->is_pending[batch]);
    stream->is_pending[batch] =
        grpc_call_start_batch(stream->call, ops, count, &stream->is_pending[batch], NULL) ==
        GRPC_CALL_OK;
}

static uint64_t deadline_of_step(const struct rpc_stream *stream)
{
    if (stream->deadline)
        return stream->deadline;
    return monotonic_ns() + stream->patience;
}

/* Like pluck, but it also gives up, for good, once the server has moved away or the caller has
 * given up. */
static bool await_until(struct rpc_stream *stream, enum batch batch, uint64_t deadline)
{
    const struct rpc_peer *peer = stream->channel->peer;
    const _Atomic bool *is_given_up = stream->attempt ? stream->attempt->is_given_up : NULL;
    while (!stream->is_left_behind && !stream->was_given_up) {
        uint64_t until = peer_end_of_turn(peer, is_given_up, deadline);
        bool succeeded = pluck(stream, batch, until);
        if (!stream->is_pending[batch]) {
            stream->heard_at = monotonic_ns();
            return succeeded;
        }
        stream->is_left_behind = peer_has_left(peer, stream->connection->address, stream->heard_at);
        stream->was_given_up = is_given_up && *is_given_up;
        if (until == deadline)
            break;
    }
    return false;
}

/* Waits for a batch within the stream's patience. */
static bool await(struct rpc_stream *stream, enum batch batch)
{
    if (stream->has_timed_out)
        return false;
    bool succeeded = await_until(stream, batch, deadline_of_step(stream));
    stream->has_timed_out = stream->is_pending[batch];
    return succeeded;
}

static void add_header(struct rpc_stream *stream, const char *key, const char *value)
{
    INVARIANT(stream->sent_header_count < COUNT_OF(stream->sent_headers));
    stream->sent_headers[stream->sent_header_count++] = (grpc_metadata){
        .key = grpc_slice_from_static_string(key), .value = grpc_slice_from_copied_string(value)};
}

static grpc_op send_headers(struct rpc_stream *stream)
{
    char value[sizeof BEARER + MAX_TOKEN_BYTES];
    if (stream->channel->may_send_token &&
        credentials_copy_token(stream->channel->peer->credentials, stpcpy(value, BEARER)))
        add_header(stream, "authorization", value);
    const struct rpc_attempt *attempt = stream->attempt;
    if (attempt && attempt->session_id) {
        (void)snprintf(value, sizeof value, "%" PRIu64 ".%" PRIu64, attempt->session_id,
                       attempt->epoch);
        add_header(stream, SESSION_HEADER, value);
    }
    if (attempt && attempt->is_part)
        add_header(stream, PART_HEADER, "1");
    return (grpc_op){
        .op = GRPC_OP_SEND_INITIAL_METADATA,
        .data.send_initial_metadata = {stream->sent_header_count, stream->sent_headers}};
}

/* Starts all that can start at once. The headers are always received, or no status comes. */
static void start_call(struct rpc_stream *stream)
{
    grpc_op ops[6] = {send_headers(stream)};
    size_t count = 1;
    if (stream->request) {
        stream->outgoing = rpc_buffer_pack(stream->request);
        stream->is_half_closed = true;
        ops[count++] =
            (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {stream->outgoing.bytes}};
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT};
    }
    ops[count++] = (grpc_op){.op = GRPC_OP_RECV_INITIAL_METADATA,
                             .data.recv_initial_metadata = {&stream->headers}};
    if (stream->has_one_reply)
        ops[count++] =
            (grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&stream->incoming.bytes}};
    ops[count++] = (grpc_op){
        .op = GRPC_OP_RECV_STATUS_ON_CLIENT,
        .data.recv_status_on_client = {&stream->trailers, &stream->code, &stream->text, NULL}};
    stream->code = GRPC_STATUS_INTERNAL;
    start(stream, BATCH_STATUS, ops, count);
}

/* Starts the call if it has not started. False if the server's name is not known by `deadline`. */
static bool launch(struct rpc_stream *stream, uint64_t deadline)
{
    if (stream->call)
        return true;
    grpc_channel *grpc = client_connection_await(stream->connection, deadline);
    if (!grpc)
        return false;
    stream->call = grpc_channel_create_call(grpc, NULL, GRPC_PROPAGATE_DEFAULTS, stream->queue,
                                            grpc_slice_from_static_string(stream->path), NULL,
                                            grpc_time(0), NULL);
    start_call(stream);
    return true;
}

gpupool_error *rpc_stream_open(struct rpc_channel *channel, const char *path, const void *request,
                               uint64_t patience, struct rpc_attempt *attempt,
                               struct rpc_stream **out)
{
    /* Unlike a call, a stream cannot be repeated if its connection's certificate is refused. */
    pthread_mutex_lock(&channel->lock);
    bool is_outdated = client_connection_is_outdated(channel->current, channel->peer);
    pthread_mutex_unlock(&channel->lock);
    if (is_outdated)
        rpc_channel_hang_up(channel);
    struct rpc_stream *stream = stream_new(channel, path, patience, 0);
    if (!stream)
        return error_no_memory();
    stream->request = request;
    stream->has_one_reply = !request;
    stream->attempt = attempt;
    if (!launch(stream, monotonic_ns() + patience))
        return rpc_stream_close(stream, NULL, NULL);
    *out = stream;
    return NULL;
}

/* ---- Messages ---- */

bool rpc_stream_send(struct rpc_stream *stream, struct rpc_buffer message)
{
    INVARIANT(!stream->is_half_closed);
    if (!await(stream, BATCH_SEND)) {
        rpc_buffer_clear(&message);
        return false;
    }
    rpc_buffer_clear(&stream->outgoing);
    stream->outgoing = message;
    start(stream, BATCH_SEND,
          &(grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {message.bytes}}, 1);
    return true;
}

enum rpc_poll rpc_stream_poll(struct rpc_stream *stream, uint64_t deadline, struct rpc_buffer *out)
{
    INVARIANT(!stream->has_one_reply);
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&stream->incoming.bytes}};
    if (!stream->is_pending[BATCH_RECEIVE])
        start(stream, BATCH_RECEIVE, &op, 1);
    if (!await_until(stream, BATCH_RECEIVE, deadline) || !stream->incoming.bytes) {
        bool is_quiet = stream->is_pending[BATCH_RECEIVE] && !stream->is_left_behind;
        return is_quiet ? RPC_POLL_QUIET : RPC_POLL_ENDED;
    }
    *out = stream->incoming;
    stream->incoming = (struct rpc_buffer){0};
    return RPC_POLL_MESSAGE;
}

bool rpc_stream_receive(struct rpc_stream *stream, struct rpc_buffer *out)
{
    enum rpc_poll result = rpc_stream_poll(stream, monotonic_ns() + stream->patience, out);
    stream->has_timed_out = result == RPC_POLL_QUIET;
    return result == RPC_POLL_MESSAGE;
}

/* ---- Closing a stream ---- */

static gpupool_error *status_of(const struct rpc_stream *stream, bool *out_is_answered)
{
    *out_is_answered =
        stream->call && !stream->has_timed_out && !stream->is_left_behind && !stream->was_given_up;
    if (stream->was_given_up)
        return error_new(STATUS_CANCELLED, CALL_GIVEN_UP);
    if (stream->is_left_behind)
        return error_new(STATUS_UNAVAILABLE, PEER_HAS_LEFT);
    if (!stream->call)
        return error_new(STATUS_DEADLINE_EXCEEDED, "the name was not looked up within %s",
                         format_duration(stream->patience).text);
    if (stream->has_timed_out)
        return error_new(STATUS_DEADLINE_EXCEEDED, "the server did not answer within %s",
                         format_duration(stream->patience).text);
    if (stream->code == GRPC_STATUS_OK)
        return NULL;
    char *text = grpc_slice_to_c_string(stream->text);
    enum status reason = status_from_trailers(&stream->trailers);
    gpupool_error *error;
    if (reason != STATUS_OK)
        error = error_new(reason, "%s", text);
    else
        error = diagnose(stream->channel->peer, stream->code, text, deadline_of_step(stream));
    gpr_free(text);
    *out_is_answered = reason != STATUS_OK;
    return error;
}

static gpupool_error *take_reply(struct rpc_stream *stream, const ProtobufCMessageDescriptor *type,
                                 void *out)
{
    gpupool_error *error = rpc_buffer_unpack(&stream->incoming, type, out);
    if (error_is(error, STATUS_INVALID_ARGUMENT))
        error->status = STATUS_PROTOCOL_ERROR;
    return error;
}

/* A connection that was up and broke is idle, until another call has it connect again. */
static bool never_connected(struct client_connection *connection)
{
    grpc_connectivity_state state = grpc_channel_check_connectivity_state(connection->grpc, 0);
    return !connection->is_shared &&
           (state == GRPC_CHANNEL_CONNECTING || state == GRPC_CHANNEL_TRANSIENT_FAILURE);
}

/* gRPC 1.51 reads errno too long after connect(), and may find there what another call has left. No
 * TCP connection fails for lack of a file. */
static bool has_failed_by_mistake(const struct client_connection *connection,
                                  const gpupool_error *error)
{
    return error_is(error, STATUS_UNAVAILABLE) && !address_is_unix(connection->address) &&
           strstr(error->message, strerror(ENOENT));
}

gpupool_error *rpc_stream_close(struct rpc_stream *stream,
                                const ProtobufCMessageDescriptor *reply_type, void *out)
{
    struct rpc_channel *channel = stream->channel;
    struct rpc_attempt unused;
    struct rpc_attempt *attempt = stream->attempt ? stream->attempt : &unused;
    if (stream->call && !stream->is_half_closed && await(stream, BATCH_SEND))
        start(stream, BATCH_SEND, &(grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT}, 1);
    (void)await(stream, BATCH_STATUS);
    gpupool_error *error = status_of(stream, &attempt->is_answered);
    attempt->answer = error ? error->status : STATUS_OK;
    attempt->may_have_arrived =
        attempt->is_answered || (stream->call && !never_connected(stream->connection));
    attempt->reply_bytes = error ? 0 : rpc_buffer_size(stream->incoming);
    if (!error && reply_type && out) {
        error = take_reply(stream, reply_type, out);
        attempt->is_answered = !error;
    }

    /* A connection serves for as long as its certificate is accepted, since the server may not
     * know the new one yet. */
    bool needs_new_certificate = error_is(error, STATUS_UNAUTHENTICATED) &&
                                 client_connection_is_outdated(stream->connection, channel->peer);
    attempt->is_worth_repeating =
        (stream->is_reused && (error_is(error, STATUS_UNAVAILABLE) || needs_new_certificate)) ||
        (!attempt->may_have_arrived && has_failed_by_mistake(stream->connection, error));
    bool is_connection_at_fault = !attempt->is_answered && (error_is_transport(error) ||
                                                            error_is(error, STATUS_PROTOCOL_ERROR));
    if (is_connection_at_fault || needs_new_certificate)
        drop_connection(channel, stream->connection);
    const struct address *address = stream->connection->address;
    rpc_stream_cancel(stream);
    return error_wrap(error, "%s", address->text);
}

/* ---- Unary calls ---- */

static struct rpc_stream *call_new(struct rpc_channel *channel, const struct rpc_unary *call,
                                   uint64_t deadline)
{
    struct rpc_stream *stream = stream_new(channel, call->path, call->timeout, deadline);
    if (stream) {
        stream->request = call->request;
        stream->has_one_reply = true;
    }
    return stream;
}

gpupool_error *rpc_call_once(struct rpc_channel *channel, const struct rpc_unary *call,
                             uint64_t deadline, struct rpc_attempt *attempt, void *out)
{
    struct rpc_stream *stream = call_new(channel, call, deadline);
    if (!stream)
        return error_no_memory();
    stream->attempt = attempt;
    (void)launch(stream, deadline);
    return rpc_stream_close(stream, call->reply_type, out);
}

struct rpc_stream *rpc_call_begin(struct rpc_channel *channel, const struct rpc_unary *call,
                                  uint64_t deadline)
{
    struct rpc_stream *stream = call_new(channel, call, deadline);
    if (stream)
        (void)launch(stream, monotonic_ns());
    return stream;
}

bool rpc_call_wait(struct rpc_stream *stream, uint64_t until)
{
    until = min_u64(until, stream->deadline);
    if (launch(stream, until))
        (void)await_until(stream, BATCH_STATUS, until);
    return (stream->call && !stream->is_pending[BATCH_STATUS]) || stream->is_left_behind ||
           monotonic_ns() >= stream->deadline;
}

gpupool_error *rpc_call_end(struct rpc_stream *stream, const struct rpc_unary *call,
                            struct rpc_attempt *attempt, void *out)
{
    if (!stream)
        return error_no_memory();
    stream->attempt = attempt;
    (void)launch(stream, stream->deadline);
    return rpc_stream_close(stream, call->reply_type, out);
}
