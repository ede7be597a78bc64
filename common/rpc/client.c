#include "common/rpc/client.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/rpc/core.h"
#include "common/signals.h"
#include "common/units.h"

/* How long a cancelled call's events are waited for. */
#define CANCEL_WAIT (20 * MILLISECOND)

struct connection {
    grpc_channel *grpc;
    _Atomic unsigned references;
    _Atomic bool is_shared; /* More than one call has used it. */
};

struct rpc_channel {
    struct address address;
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

static struct connection *connection_new(const struct address *address)
{
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    grpc_arg args[] = {
        SHARED_ARGS,
        INTEGER_ARG(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
        INTEGER_ARG(GRPC_ARG_ENABLE_RETRIES, 0),
        INTEGER_ARG(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        INTEGER_ARG(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1),
        {.type = GRPC_ARG_STRING,
         .key = GRPC_ARG_DEFAULT_AUTHORITY,
         .value.string = address_is_unix(address) ? "localhost" : (char *)address->text},
    };
    /* Without a scheme, a host named like one of gRPC's would be read as that. */
    char target[8 + TARGET_BYTES];
    core_format_target(address, stpcpy(target, address_is_unix(address) ? "" : "dns:///"));
    grpc_channel_credentials *credentials = grpc_insecure_credentials_create();
    sigset_t previous = signals_block_all();
    connection->grpc =
        grpc_channel_create(target, credentials, &(grpc_channel_args){COUNT_OF(args), args});
    /* Connecting now has gRPC start its remaining threads here. */
    grpc_channel_check_connectivity_state(connection->grpc, 1);
    signals_restore(&previous);
    grpc_channel_credentials_release(credentials);
    connection->references = 1;
    connection->is_shared = false;
    return connection;
}

static void connection_unref(struct connection *connection)
{
    if (connection && --connection->references == 0) {
        grpc_channel_destroy(connection->grpc);
        free(connection);
    }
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

static gpr_timespec grpc_time(uint64_t deadline)
{
    if (deadline == 0)
        return gpr_inf_future(GPR_CLOCK_MONOTONIC);
    int64_t left = (int64_t)subtract_floor(deadline, monotonic_ns());
    return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(left, GPR_TIMESPAN));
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
    grpc_call_unref(stream->call);
    grpc_completion_queue_shutdown(stream->queue);
    grpc_completion_queue_destroy(stream->queue);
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

gpupool_error *rpc_channel_new(const struct address *address, struct rpc_channel **out)
{
    struct rpc_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return error_no_memory();
    channel->address = *address;
    pthread_mutex_init(&channel->lock, NULL);
    *out = channel;
    return NULL;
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
        channel->current = connection_new(&channel->address);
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

    /* A queue of its own, since gRPC lets only a few threads pluck one. */
    stream->queue = grpc_completion_queue_create_for_pluck(NULL);
    stream->call = grpc_channel_create_call(stream->connection->grpc, NULL, GRPC_PROPAGATE_DEFAULTS,
                                            stream->queue, grpc_slice_from_static_string(path),
                                            NULL, grpc_time(deadline), NULL);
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

/* Starts all that can start at once. The headers are always received, or no status comes. */
static void start_call(struct rpc_stream *stream, const void *request, bool has_one_reply)
{
    grpc_op ops[6] = {{.op = GRPC_OP_SEND_INITIAL_METADATA}};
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

/* What to make of a status that no gpupool server wrote. */
static gpupool_error *transport_error(grpc_status_code code, const char *text)
{
    /* gRPC nests its causes, and the innermost is the one that means something to a person. */
    const char *cause = text;
    for (const char *at = text; (at = strstr(at, ": ")) && at[2];)
        cause = at += 2;

    if (strstr(text, "http1"))
        return error_new(STATUS_PROTOCOL_ERROR, "this is an HTTP server, not gpupoold");
    switch (code) {
    case GRPC_STATUS_UNAVAILABLE:
        return error_new(STATUS_UNAVAILABLE, "cannot reach the server (%s); is gpupoold running?",
                         cause);
    case GRPC_STATUS_DEADLINE_EXCEEDED:
        return error_new(STATUS_DEADLINE_EXCEEDED, "the server gave up on the call (%s)", cause);
    case GRPC_STATUS_CANCELLED:
        return error_new(STATUS_CANCELLED, "the server cancelled the call (%s)", cause);
    case GRPC_STATUS_RESOURCE_EXHAUSTED:
        return error_new(STATUS_LIMIT_EXCEEDED, "%s", cause);
    case GRPC_STATUS_UNIMPLEMENTED:
        return error_new(STATUS_PROTOCOL_ERROR, "this is some other gRPC service, not gpupoold");
    default:
        return error_new(STATUS_PROTOCOL_ERROR, "unexpected gRPC status %d (%s)", code, cause);
    }
}

static gpupool_error *status_of(const struct rpc_stream *stream)
{
    if (stream->has_timed_out ||
        (stream->deadline && stream->code == GRPC_STATUS_DEADLINE_EXCEEDED))
        return error_new(STATUS_DEADLINE_EXCEEDED, "the server did not answer within %s",
                         format_duration(stream->patience).text);
    if (stream->code == GRPC_STATUS_OK)
        return NULL;
    char *text = grpc_slice_to_c_string(stream->text);
    enum status reason = core_unpack_reason(&stream->trailers);
    gpupool_error *error =
        reason ? error_new(reason, "%s", text) : transport_error(stream->code, text);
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
    return error_wrap(error, "%s", channel->address.text);
}

static struct rpc_stream *begin(struct rpc_channel *channel, const struct rpc_unary *call,
                                uint64_t deadline)
{
    struct rpc_stream *stream = stream_new(channel, call->path, call->timeout, deadline);
    if (stream)
        start_call(stream, call->request, true);
    return stream;
}

struct rpc_stream *rpc_call_begin(struct rpc_channel *channel, const struct rpc_unary *call)
{
    return begin(channel, call, monotonic_ns() + call->timeout);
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
        *call->may_have_arrived = !never_connected(stream->connection);
    gpupool_error *error = rpc_stream_close(stream, call->reply_type, out);
    if (!is_reused || !error_is(error, STATUS_UNAVAILABLE) || monotonic_ns() >= deadline ||
        !(stream = begin(channel, call, deadline)))
        return error;
    error_free(error);
    return rpc_stream_close(stream, call->reply_type, out);
}

gpupool_error *rpc_call(struct rpc_channel *channel, const struct rpc_unary *call, void *out)
{
    return rpc_call_end(rpc_call_begin(channel, call), call, out);
}
