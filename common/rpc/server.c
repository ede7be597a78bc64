#include "common/rpc/server.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <uv.h>

#include "common/rpc/core.h"

enum { MAX_THREADS = 4, WAITING_ACCEPTS = 32, MAX_CALLS = 16384 };

/* A fuse, not back-pressure: past it, gRPC fails calls wholesale. It is above what MAX_STREAMS of
 * the library's uploads hold. */
#define BUFFER_QUOTA_BYTES (MAX_STREAMS * (WINDOW_BYTES + 2 * PIECE_BYTES))
#define CANCEL_WAIT (2 * SECOND)

/* What gRPC hands back when a batch is done. */
struct tag {
    void (*done)(struct tag *tag, bool succeeded);
};

struct rpc_server {
    struct rpc_server_config config;
    grpc_server *grpc;
    grpc_completion_queue *queue;
    uv_thread_t threads[MAX_THREADS];
    size_t thread_count;
    struct tag shutdown_tag;
    _Atomic size_t stream_count, waiting_accepts;

    uv_mutex_t lock;
    uv_cond_t changed;
    LIST_HEAD(, rpc_call) calls; /* Those still waiting to be accepted too. */
    size_t call_count;
    bool is_stopping, is_shut_down;
};

struct rpc_call {
    struct rpc_server *server;
    LIST_ENTRY(rpc_call) in_server;
    _Atomic unsigned references;    /* The handler's, and one for each batch. */
    _Atomic uint64_t waiting_since; /* 0 unless a batch waits on the peer. */
    struct tag accepted, closed, received, sent, finished;

    grpc_call *grpc;
    grpc_call_details details;
    grpc_metadata_array metadata;
    const struct rpc_method *method;
    uint64_t arrived_at;
    void *request;
    bool counts_as_stream, has_sent_metadata;

    int was_cancelled; /* gRPC's output. */
    _Atomic bool is_cancelled;

    struct rpc_buffer incoming, outgoing;
    grpc_metadata trailer;
    void (*on_message)(void *state, struct rpc_buffer message);
    void (*on_sent)(void *state, bool is_sent);
    void *state;
};

static void call_unref(struct rpc_call *call)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot count references. */
    if (--call->references)
        return;
    struct rpc_server *server = call->server;
    uv_mutex_lock(&server->lock);
    LIST_REMOVE(call, in_server);
    uv_mutex_unlock(&server->lock);

    server->stream_count -= call->counts_as_stream;
    wire_free(call->request);
    grpc_call_details_destroy(&call->details);
    grpc_metadata_array_destroy(&call->metadata);
    if (call->grpc)
        grpc_call_unref(call->grpc);
    free(call);

    uv_mutex_lock(&server->lock);
    if (--server->call_count == 0)
        uv_cond_broadcast(&server->changed);
    uv_mutex_unlock(&server->lock);
}

static void start_batch(struct rpc_call *call, const grpc_op *ops, size_t count, struct tag *tag)
{
    /* One reference is the batch's. The other outlasts the start, which the event can overtake. */
    call->references += 2;
    if (tag != &call->closed && !(tag == &call->sent && call->method->kind == RPC_WATCH))
        call->waiting_since = max_u64(call->server->config.clock(), 1);
    if (grpc_call_start_batch(call->grpc, ops, count, tag, NULL) != GRPC_CALL_OK)
        abort(); /* Only a handler that breaks the rules of server.h gets here. */
    call_unref(call);
}

static void on_closed(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, closed);
    call->is_cancelled = call->was_cancelled || !succeeded;
    call_unref(call);
}

bool rpc_call_is_cancelled(const struct rpc_call *call)
{
    return call->is_cancelled;
}

void *rpc_call_context(const struct rpc_call *call)
{
    return call->server->config.context;
}

static void on_received(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, received);
    struct rpc_buffer message = call->incoming;
    call->incoming = (struct rpc_buffer){0};
    call->waiting_since = 0;
    if (!succeeded)
        rpc_buffer_clear(&message);
    call->on_message(call->state, message);
    call_unref(call);
}

void rpc_call_receive(struct rpc_call *call,
                      void (*on_message)(void *state, struct rpc_buffer message), void *state)
{
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&call->incoming.bytes}};
    call->on_message = on_message;
    call->state = state;
    start_batch(call, &op, 1, &call->received);
}

/* The first batch that sends anything, a bare status too, must carry the initial metadata. */
static size_t add_send_ops(struct rpc_call *call, struct rpc_buffer message, grpc_op *ops)
{
    size_t count = 0;
    if (!call->has_sent_metadata)
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA};
    call->has_sent_metadata = true;
    call->outgoing = message;
    if (message.bytes)
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {message.bytes}};
    return count;
}

static void on_message_sent(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, sent);
    rpc_buffer_clear(&call->outgoing);
    call->waiting_since = 0;
    call->on_sent(call->state, succeeded);
    call_unref(call);
}

void rpc_call_send(struct rpc_call *call, struct rpc_buffer message,
                   void (*on_sent)(void *state, bool is_sent), void *state)
{
    grpc_op ops[2];
    call->on_sent = on_sent;
    call->state = state;
    start_batch(call, ops, add_send_ops(call, message, ops), &call->sent);
}

static void on_finished(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, finished);
    (void)succeeded;
    rpc_buffer_clear(&call->outgoing);
    grpc_slice_unref(call->trailer.value);
    call->waiting_since = 0;
    call_unref(call);
}

void rpc_call_finish(struct rpc_call *call, gpupool_error *error, struct rpc_buffer last)
{
    const struct rpc_server_config *config = &call->server->config;
    enum status status = call->is_cancelled ? STATUS_CANCELLED : error ? error->status : STATUS_OK;
    if (call->method)
        config->observe(config->context, (size_t)(call->method - config->methods), status,
                        monotonic_ns() - call->arrived_at);
    if (error)
        rpc_buffer_clear(&last);
    grpc_op ops[3];
    size_t count = add_send_ops(call, last, ops);
    grpc_slice text = grpc_slice_from_copied_string(error ? error->message : "");
    call->trailer = error ? core_pack_details(error) : (grpc_metadata){.value = grpc_empty_slice()};
    ops[count++] = (grpc_op){
        .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
        .data.send_status_from_server = {.trailing_metadata_count = error != NULL,
                                         .trailing_metadata = &call->trailer,
                                         .status = core_code_of(error ? error->status : STATUS_OK),
                                         .status_details = &text},
    };
    start_batch(call, ops, count, &call->finished);
    grpc_slice_unref(text);
    error_free(error);
    call_unref(call);
}

static void on_request(void *state, struct rpc_buffer message)
{
    struct rpc_call *call = state;
    gpupool_error *error = rpc_buffer_unpack(&message, call->method->request_type, &call->request);
    rpc_buffer_clear(&message);
    if (error)
        rpc_call_reply(call, error, NULL);
    else
        call->method->handle(call, call->request);
}

static gpupool_error *admit(struct rpc_call *call, size_t call_count)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot count references. */
    struct rpc_server *server = call->server;
    for (size_t i = 0; i < server->config.method_count && !call->method; i++)
        if (grpc_slice_str_cmp(call->details.method, server->config.methods[i].path) == 0)
            call->method = &server->config.methods[i];
    if (!call->method)
        return error_new(STATUS_UNSUPPORTED, "gpupoold " PROJECT_VERSION " does not have this RPC");
    if (call_count > MAX_CALLS)
        return error_new(STATUS_LIMIT_EXCEEDED, "%d calls are in progress, the limit", MAX_CALLS);
    call->counts_as_stream = call->method->kind != RPC_UNARY;
    if (call->counts_as_stream && ++server->stream_count > MAX_STREAMS)
        return error_new(STATUS_LIMIT_EXCEEDED, "%d streams are open, the limit", MAX_STREAMS);
    return NULL;
}

static size_t await_calls(struct rpc_server *server);

static void on_accepted(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, accepted);
    call->server->waiting_accepts--;
    if (!succeeded) {
        call_unref(call);
        return;
    }
    call->arrived_at = monotonic_ns();
    size_t call_count = await_calls(call->server);
    grpc_op op = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                  .data.recv_close_on_server = {&call->was_cancelled}};
    start_batch(call, &op, 1, &call->closed);

    gpupool_error *error = admit(call, call_count);
    if (error)
        rpc_call_reply(call, error, NULL);
    else if (call->method->request_type)
        rpc_call_receive(call, on_request, call);
    else
        call->method->handle(call, NULL);
}

/* Tops up the requests for new calls, and returns how many calls are in progress. */
static size_t await_calls(struct rpc_server *server)
{
    uv_mutex_lock(&server->lock);
    struct rpc_call *call;
    while (!server->is_stopping && server->waiting_accepts < WAITING_ACCEPTS &&
           (call = malloc(sizeof *call))) {
        *call = (struct rpc_call){
            .server = server,
            .references = 1,
            .accepted = {on_accepted},
            .closed = {on_closed},
            .received = {on_received},
            .sent = {on_message_sent},
            .finished = {on_finished},
        };
        grpc_call_details_init(&call->details);
        grpc_metadata_array_init(&call->metadata);
        LIST_INSERT_HEAD(&server->calls, call, in_server);
        server->call_count++;
        server->waiting_accepts++;
        grpc_server_request_call(server->grpc, &call->grpc, &call->details, &call->metadata,
                                 server->queue, server->queue, &call->accepted);
    }
    size_t count = server->call_count - server->waiting_accepts;
    uv_mutex_unlock(&server->lock);
    return count;
}

static void poll_queue(void *argument)
{
    struct rpc_server *server = argument;
    for (;;) {
        grpc_event event =
            grpc_completion_queue_next(server->queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return;
        struct tag *tag = event.tag;
        tag->done(tag, event.success);
    }
}

gpupool_error *rpc_server_new(const struct rpc_server_config *config, struct rpc_server **out)
{
    struct rpc_server *server = calloc(1, sizeof *server);
    if (!server)
        return error_no_memory();
    server->config = *config;
    uv_mutex_init(&server->lock);
    uv_cond_init(&server->changed);

    grpc_init();
    grpc_resource_quota *quota = grpc_resource_quota_create("gpupoold");
    grpc_resource_quota_resize(quota, BUFFER_QUOTA_BYTES);
    grpc_arg args[] = {
        SHARED_ARGS,
        INTEGER_ARG(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        INTEGER_ARG(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000),
        /* Above our own limit, which refuses a stream where gRPC's would leave it waiting. */
        INTEGER_ARG(GRPC_ARG_MAX_CONCURRENT_STREAMS, 2 * MAX_STREAMS),
        INTEGER_ARG(GRPC_ARG_ALLOW_REUSEPORT, 0),
        INTEGER_ARG(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10000),
        {.type = GRPC_ARG_POINTER,
         .key = GRPC_ARG_RESOURCE_QUOTA,
         .value.pointer = {quota, grpc_resource_quota_arg_vtable()}},
    };
    server->grpc = grpc_server_create(&(grpc_channel_args){COUNT_OF(args), args}, NULL);
    grpc_resource_quota_unref(quota);
    server->queue = grpc_completion_queue_create_for_next(NULL);
    grpc_server_register_completion_queue(server->grpc, server->queue, NULL);
    *out = server;
    return NULL;
}

gpupool_error *rpc_server_listen(struct rpc_server *server, struct address *address)
{
    char target[TARGET_BYTES];
    core_format_target(address, target);
    grpc_server_credentials *credentials = grpc_insecure_server_credentials_create();
    int port = grpc_server_add_http2_port(server->grpc, target, credentials);
    grpc_server_credentials_release(credentials);
    if (port == 0)
        return error_new(STATUS_UNAVAILABLE, "cannot listen on %s", address->text);
    if (!address_is_unix(address))
        address_set_tcp(address, address->host, (uint16_t)port);
    return NULL;
}

gpupool_error *rpc_server_start(struct rpc_server *server)
{
    size_t wanted = min_u64(max_u64(uv_available_parallelism() / 2, 1), MAX_THREADS);
    while (server->thread_count < wanted &&
           uv_thread_create(&server->threads[server->thread_count], poll_queue, server) == 0)
        server->thread_count++;
    if (server->thread_count == 0)
        return error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot start a thread");
    grpc_server_start(server->grpc);
    await_calls(server);
    return NULL;
}

void rpc_server_cancel_stalled(struct rpc_server *server, uint64_t limit)
{
    uint64_t now = server->config.clock();
    struct rpc_call *call;
    uv_mutex_lock(&server->lock);
    LIST_FOREACH (call, &server->calls, in_server) {
        uint64_t since = call->waiting_since;
        if (since && subtract_floor(now, since) > limit && !call->is_cancelled)
            grpc_call_cancel_with_status(call->grpc, GRPC_STATUS_DEADLINE_EXCEEDED,
                                         "the call made no progress for too long", NULL);
    }
    uv_mutex_unlock(&server->lock);
}

static void on_shut_down(struct tag *tag, bool succeeded)
{
    struct rpc_server *server = CONTAINER_OF(tag, struct rpc_server, shutdown_tag);
    (void)succeeded;
    uv_mutex_lock(&server->lock);
    server->is_shut_down = true;
    uv_cond_broadcast(&server->changed);
    uv_mutex_unlock(&server->lock);
}

static bool wait_for_quiet(struct rpc_server *server, bool and_shutdown, uint64_t timeout)
{
    uint64_t deadline = monotonic_ns() + timeout;
    bool is_quiet;
    uv_mutex_lock(&server->lock);
    while (!(is_quiet = server->call_count == 0 && (server->is_shut_down || !and_shutdown)) &&
           monotonic_ns() < deadline)
        uv_cond_timedwait(&server->changed, &server->lock,
                          subtract_floor(deadline, monotonic_ns()));
    uv_mutex_unlock(&server->lock);
    return is_quiet;
}

bool rpc_server_stop(struct rpc_server *server, uint64_t grace)
{
    if (server->thread_count == 0)
        return true;
    uv_mutex_lock(&server->lock);
    server->is_stopping = true;
    uv_mutex_unlock(&server->lock);

    server->shutdown_tag.done = on_shut_down;
    grpc_server_shutdown_and_notify(server->grpc, server->queue, &server->shutdown_tag);
    wait_for_quiet(server, false, grace);
    /* Needed with no call open too: an idle connection holds the shutdown up for seconds. */
    grpc_server_cancel_all_calls(server->grpc);
    return wait_for_quiet(server, true, CANCEL_WAIT);
}

void rpc_server_free(struct rpc_server *server)
{
    if (!server)
        return;
    if (server->thread_count == 0) {
        /* gRPC lets go of its listeners only through a start and a shutdown. */
        grpc_server_start(server->grpc);
        grpc_server_shutdown_and_notify(server->grpc, server->queue, NULL);
        grpc_server_cancel_all_calls(server->grpc);
        grpc_completion_queue_next(server->queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    }
    grpc_server_destroy(server->grpc);
    grpc_completion_queue_shutdown(server->queue);
    for (size_t i = 0; i < server->thread_count; i++)
        uv_thread_join(&server->threads[i]);
    grpc_completion_queue_destroy(server->queue);
    grpc_shutdown();
    uv_cond_destroy(&server->changed);
    uv_mutex_destroy(&server->lock);
    free(server);
}
