#include "common/rpc/server.h"

#include <grpc/support/log.h>
#include <stdlib.h>

#include "common/rpc/server_parts.h"

enum { WAITING_ACCEPTS = 32 };

/* A fuse, not back-pressure: past it, gRPC fails calls wholesale. It is above what MAX_STREAMS of
 * the library's uploads hold. */
#define BUFFER_QUOTA_BYTES (MAX_STREAMS * (WINDOW_BYTES + 2 * PIECE_BYTES))
#define CANCEL_WAIT (2 * SECOND)

static void on_accepted(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, accepted);
    call->server->waiting_accepts--;
    if (!succeeded) {
        call_unref(call);
        return;
    }
    call->arrived_at = monotonic_ns();
    /* As a rule a call's end does this, when nobody is waiting for it. */
    if (call->server->waiting_accepts < WAITING_ACCEPTS / 2)
        server_await_calls(call->server);
    call_begin(call);
}

void server_await_calls(struct rpc_server *server)
{
    uv_mutex_lock(&server->lock);
    struct rpc_call *call;
    while (!server->is_stopping && server->waiting_accepts < WAITING_ACCEPTS &&
           (call = call_new(server))) {
        call->accepted.done = on_accepted;
        LIST_INSERT_HEAD(&server->calls, call, in_server);
        server->call_count++;
        server->waiting_accepts++;
        TAG_GIVEN(&call->accepted);
        grpc_server_request_call(server->grpc, &call->grpc, &call->details, &call->metadata,
                                 server->queue, server->queue, &call->accepted);
    }
    uv_mutex_unlock(&server->lock);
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
        TAG_TAKEN(tag);
        tag->done(tag, event.success);
    }
}

/* The releases that have credentials.h log through abseil, which C cannot reach. */
#if __has_include(<grpc/credentials.h>)
void rpc_divert_log(void (*report)(const char *message))
{
    (void)report;
}
#else
static void (*report_to)(const char *message);

/* Below errors are only traces, which show the headers and so the tokens. */
static void on_grpc_log(gpr_log_func_args *entry)
{
    if (entry->severity == GPR_LOG_SEVERITY_ERROR)
        report_to(entry->message);
}

void rpc_divert_log(void (*report)(const char *message))
{
    report_to = report;
    gpr_set_log_function(on_grpc_log);
}
#endif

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
        INTEGER_ARG(GRPC_ARG_ENABLE_DEADLINE_CHECKS, 1),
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
    grpc_server_credentials *credentials = server->tls && !address_is_unix(address)
                                               ? server_tls_credentials(server->tls)
                                               : grpc_insecure_server_credentials_create();
    if (!credentials)
        return error_no_memory();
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
    server_await_calls(server);
    return NULL;
}

void rpc_server_tend(struct rpc_server *server, uint64_t limit)
{
    uint64_t now = server->config.clock();
    struct rpc_call *call;
    /* After a lack of memory there may be no call left whose end would ask for the next. */
    server_await_calls(server);
    uv_mutex_lock(&server->lock);
    LIST_FOREACH (call, &server->calls, in_server) {
        uint64_t since = call->waiting_since;
        if (since && subtract_floor(now, since) > limit && !call->is_cancelled)
            grpc_call_cancel_with_status(call->grpc, GRPC_STATUS_DEADLINE_EXCEEDED,
                                         "the call made no progress for too long", NULL);
    }
    uv_mutex_unlock(&server->lock);
}

void rpc_server_review(struct rpc_server *server)
{
    struct rpc_call *call;
    server->review_count++;
    uv_mutex_lock(&server->lock);
    LIST_FOREACH (call, &server->calls, in_server)
        if (call->is_admitted && !call->is_cancelled)
            call_review(call);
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
    TAG_GIVEN(&server->shutdown_tag);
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
    server_tls_free(server->tls);
    uv_cond_destroy(&server->changed);
    uv_mutex_destroy(&server->lock);
    free(server);
}
