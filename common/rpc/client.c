#include "common/rpc/client.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/rpc/connection.h"
#include "common/rpc/diagnosis.h"
#include "common/signals.h"
#include "common/units.h"

/* How long a cancelled call's events are waited for. */
#define CANCEL_WAIT (20 * MILLISECOND)

#define BEARER "Bearer "

struct rpc_channel {
    const struct rpc_peer *peer;
    bool may_send_token;
    pthread_mutex_t lock;
    struct connection *current;
};

/* The batches that a stream can have under way. The address of each one's flag is its tag. */
enum batch { BATCH_SEND, BATCH_RECEIVE, BATCH_STATUS, BATCH_COUNT };

struct rpc_stream {
    struct rpc_channel *channel;
    struct connection *connection;
    grpc_completion_queue *queue;
    grpc_call *call;
    bool is_pending[BATCH_COUNT];
    bool is_reused, is_half_closed, has_timed_out;
    uint64_t patience;
    uint64_t deadline; /* A unary call's; a stream has none. */

    struct rpc_buffer outgoing, incoming;
    grpc_metadata authorization; /* Empty without a token. */
    grpc_metadata_array headers, trailers;
    grpc_status_code code;
    grpc_slice text;
    SLIST_ENTRY(rpc_stream) in_abandoned;
};

/* A send to a stopped peer with a full socket does not end when it is cancelled. Such a stream is
 * left here until the peer runs again or dies. */
static SLIST_HEAD(, rpc_stream) abandoned;
static pthread_mutex_t abandoned_lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_forked;

static void note_fork(void)
{
    is_forked = true;
}

static void start_grpc(void)
{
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

static void drop_connection(struct rpc_channel *channel, struct connection *connection)
{
    pthread_mutex_lock(&channel->lock);
    bool is_current = channel->current == connection;
    if (is_current)
        channel->current = NULL;
    pthread_mutex_unlock(&channel->lock);
    if (is_current)
        connection_unref(connection);
}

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

static bool try_to_free(struct rpc_stream *stream, uint64_t deadline)
{
    for (int batch = 0; batch < BATCH_COUNT; batch++)
        if (!pluck(stream, (enum batch)batch, deadline) && stream->is_pending[batch])
            return false;
    rpc_buffer_clear(&stream->outgoing);
    rpc_buffer_clear(&stream->incoming);
    grpc_metadata_array_destroy(&stream->headers);
    grpc_metadata_array_destroy(&stream->trailers);
    grpc_slice_unref(stream->text);
    grpc_slice_unref(stream->authorization.value);
    grpc_call_unref(stream->call);
    connection_give_queue(stream->connection, stream->queue);
    connection_unref(stream->connection);
    free(stream);
    return true;
}

static void reap_abandoned(void)
{
    pthread_mutex_lock(&abandoned_lock);
    for (struct rpc_stream **link = &SLIST_FIRST(&abandoned); *link;) {
        struct rpc_stream *next = SLIST_NEXT(*link, in_abandoned);
        if (try_to_free(*link, 1))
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

gpupool_error *rpc_channel_new(const struct rpc_peer *peer, struct rpc_channel **out)
{
    struct rpc_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return error_no_memory();
    gpupool_error *danger = credentials_check_route(peer->credentials, peer->address);
    channel->peer = peer;
    channel->may_send_token = !danger;
    error_free(danger);
    pthread_mutex_init(&channel->lock, NULL);
    *out = channel;
    return NULL;
}

void rpc_channel_hang_up(struct rpc_channel *channel)
{
    pthread_mutex_lock(&channel->lock);
    struct connection *connection = channel->current;
    channel->current = NULL;
    pthread_mutex_unlock(&channel->lock);
    connection_unref(connection);
}

void rpc_channel_free(struct rpc_channel *channel)
{
    if (!channel)
        return;
    reap_abandoned();
    connection_unref(channel->current);
    pthread_mutex_destroy(&channel->lock);
    free(channel);
}

static struct rpc_stream *stream_new(struct rpc_channel *channel, const char *path,
                                     uint64_t patience, uint64_t deadline)
{
    struct rpc_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return NULL;
    *stream = (struct rpc_stream){
        .channel = channel, .patience = patience, .deadline = deadline, .text = grpc_empty_slice()};

    pthread_mutex_lock(&channel->lock);
    stream->is_reused = channel->current != NULL;
    if (!channel->current)
        channel->current = connection_new(channel->peer);
    if ((stream->connection = channel->current)) {
        stream->connection->references++;
        stream->connection->is_shared = stream->is_reused;
    }
    pthread_mutex_unlock(&channel->lock);
    if (!stream->connection) {
        free(stream);
        return NULL;
    }
    if (!stream->is_reused)
        reap_abandoned();

    /* A queue of its own, since gRPC lets only a few threads pluck one. The deadline is kept by
     * whoever waits, who then cancels; gRPC's would cost a timer on each side of every call. */
    stream->queue = connection_take_queue(stream->connection);
    stream->call = grpc_channel_create_call(stream->connection->grpc, NULL, GRPC_PROPAGATE_DEFAULTS,
                                            stream->queue, grpc_slice_from_static_string(path),
                                            NULL, grpc_time(0), NULL);
    return stream;
}

static void start(struct rpc_stream *stream, enum batch batch, const grpc_op *ops, size_t count)
{
    stream->is_pending[batch] =
        grpc_call_start_batch(stream->call, ops, count, &stream->is_pending[batch], NULL) ==
        GRPC_CALL_OK;
}

/* Waits for a batch within the stream's patience. */
static bool await(struct rpc_stream *stream, enum batch batch)
{
    if (stream->has_timed_out)
        return false;
    bool succeeded = pluck(stream, batch,
                           stream->deadline ? stream->deadline : monotonic_ns() + stream->patience);
    stream->has_timed_out = stream->is_pending[batch];
    return succeeded;
}

static grpc_op send_headers(struct rpc_stream *stream)
{
    grpc_op op = {.op = GRPC_OP_SEND_INITIAL_METADATA};
    char value[sizeof BEARER + MAX_TOKEN_BYTES];
    if (stream->channel->may_send_token &&
        credentials_copy_token(stream->channel->peer->credentials, stpcpy(value, BEARER))) {
        stream->authorization.key = grpc_slice_from_static_string("authorization");
        stream->authorization.value = grpc_slice_from_copied_string(value);
        op.data.send_initial_metadata.count = 1;
        op.data.send_initial_metadata.metadata = &stream->authorization;
    }
    return op;
}

/* Starts all that can start at once. The headers are always received, or no status comes. */
static void start_call(struct rpc_stream *stream, const void *request, bool has_one_reply)
{
    grpc_op ops[6] = {send_headers(stream)};
    size_t count = 1;
    if (request) {
        stream->outgoing = rpc_buffer_pack(request);
        stream->is_half_closed = true;
        ops[count++] =
            (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {stream->outgoing.bytes}};
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT};
    }
    ops[count++] = (grpc_op){.op = GRPC_OP_RECV_INITIAL_METADATA,
                             .data.recv_initial_metadata = {&stream->headers}};
    if (has_one_reply)
        ops[count++] =
            (grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&stream->incoming.bytes}};
    ops[count++] = (grpc_op){
        .op = GRPC_OP_RECV_STATUS_ON_CLIENT,
        .data.recv_status_on_client = {&stream->trailers, &stream->code, &stream->text, NULL}};
    stream->code = GRPC_STATUS_INTERNAL;
    start(stream, BATCH_STATUS, ops, count);
}

gpupool_error *rpc_stream_open(struct rpc_channel *channel, const char *path, const void *request,
                               uint64_t patience, struct rpc_stream **out)
{
    /* Unlike a call, a stream cannot be repeated if its connection's certificate is refused. */
    pthread_mutex_lock(&channel->lock);
    bool is_outdated = connection_is_outdated(channel->current, channel->peer);
    pthread_mutex_unlock(&channel->lock);
    if (is_outdated)
        rpc_channel_hang_up(channel);
    if (!(*out = stream_new(channel, path, patience, 0)))
        return error_no_memory();
    start_call(*out, request, !request);
    return NULL;
}

bool rpc_stream_is_reused(const struct rpc_stream *stream)
{
    return stream->is_reused;
}

bool rpc_stream_send(struct rpc_stream *stream, struct rpc_buffer message)
{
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
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&stream->incoming.bytes}};
    if (!stream->is_pending[BATCH_RECEIVE])
        start(stream, BATCH_RECEIVE, &op, 1);
    if (!pluck(stream, BATCH_RECEIVE, deadline) || !stream->incoming.bytes)
        return stream->is_pending[BATCH_RECEIVE] ? RPC_POLL_QUIET : RPC_POLL_ENDED;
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

static gpupool_error *status_of(const struct rpc_stream *stream)
{
    if (stream->has_timed_out)
        return error_new(STATUS_DEADLINE_EXCEEDED, "the server did not answer within %s",
                         format_duration(stream->patience).text);
    if (stream->code == GRPC_STATUS_OK)
        return NULL;
    char *text = grpc_slice_to_c_string(stream->text);
    enum status reason = core_unpack_reason(&stream->trailers);
    uint64_t deadline = stream->deadline ? stream->deadline : monotonic_ns() + stream->patience;
    gpupool_error *error = reason ? error_new(reason, "%s", text)
                                  : diagnose(stream->channel->peer, stream->code, text, deadline);
    gpr_free(text);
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

gpupool_error *rpc_stream_close(struct rpc_stream *stream,
                                const ProtobufCMessageDescriptor *reply_type, void *out)
{
    if (!stream->is_half_closed && await(stream, BATCH_SEND))
        start(stream, BATCH_SEND, &(grpc_op){.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT}, 1);
    await(stream, BATCH_STATUS);
    gpupool_error *error = status_of(stream);
    if (!error && reply_type && out)
        error = take_reply(stream, reply_type, out);

    struct rpc_channel *channel = stream->channel;
    if (error_is_transport(error) || error_is(error, STATUS_PROTOCOL_ERROR))
        drop_connection(channel, stream->connection);
    rpc_stream_cancel(stream);
    return error_wrap(error, "%s", channel->peer->address->text);
}

struct rpc_stream *rpc_call_begin_until(struct rpc_channel *channel, const struct rpc_unary *call,
                                        uint64_t deadline)
{
    struct rpc_stream *stream = stream_new(channel, call->path, call->timeout, deadline);
    if (stream)
        start_call(stream, call->request, true);
    return stream;
}

struct rpc_stream *rpc_call_begin(struct rpc_channel *channel, const struct rpc_unary *call)
{
    return rpc_call_begin_until(channel, call, monotonic_ns() + call->timeout);
}

bool rpc_call_wait(struct rpc_stream *stream, uint64_t until)
{
    (void)pluck(stream, BATCH_STATUS, min_u64(until, stream->deadline));
    return !stream->is_pending[BATCH_STATUS] || monotonic_ns() >= stream->deadline;
}

/* A connection that was up and broke is idle, until another call has it connect again. */
static bool never_connected(struct connection *connection)
{
    grpc_connectivity_state state = grpc_channel_check_connectivity_state(connection->grpc, 0);
    return !connection->is_shared &&
           (state == GRPC_CHANNEL_CONNECTING || state == GRPC_CHANNEL_TRANSIENT_FAILURE);
}

gpupool_error *rpc_call_end(struct rpc_stream *stream, const struct rpc_unary *call, void *out)
{
    if (!stream)
        return error_no_memory();
    struct rpc_channel *channel = stream->channel;
    uint64_t deadline = stream->deadline;
    bool is_reused = stream->is_reused;
    await(stream, BATCH_STATUS);
    if (call->may_have_arrived)
        *call->may_have_arrived =
            stream->code == GRPC_STATUS_OK || !never_connected(stream->connection);
    /* A connection serves for as long as its certificate is accepted, since the server may not
     * know the new one yet. */
    bool needs_new_certificate = stream->code == GRPC_STATUS_UNAUTHENTICATED &&
                                 connection_is_outdated(stream->connection, channel->peer);
    if (needs_new_certificate)
        drop_connection(channel, stream->connection);
    gpupool_error *error = rpc_stream_close(stream, call->reply_type, out);
    bool may_pass = error_is(error, STATUS_UNAVAILABLE) || needs_new_certificate;
    if (!is_reused || !may_pass || monotonic_ns() >= deadline ||
        !(stream = rpc_call_begin_until(channel, call, deadline)))
        return error;
    error_free(error);
    return rpc_stream_close(stream, call->reply_type, out);
}

gpupool_error *rpc_call(struct rpc_channel *channel, const struct rpc_unary *call, void *out)
{
    return rpc_call_end(rpc_call_begin(channel, call), call, out);
}
