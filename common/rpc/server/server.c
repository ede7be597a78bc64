/* Puts the server together, and starts and stops it. A connection comes from the acceptor, and is
 * given to gRPC and to a relay. Its calls come out of gRPC's queue on the server's own threads.
 *
 * The server never holds two of its locks at once. */
#include "common/rpc/server.h"

#include <grpc/grpc_posix.h>
#include <grpc/support/log.h>
#include <stdlib.h>

#include "common/rpc/abseil_log.h"
#include "common/rpc/listener/acceptor.h"
#include "common/rpc/server/call.h"
#include "common/rpc/server/relay.h"
#include "common/rpc/status.h"
#include "common/threads.h"

enum { MAX_THREADS = 4 };

/* When the server gains tenants, it cuts off the calls on handed-over connections. Their answers
 * have this long to arrive before those connections are shed. */
#define HANDED_OVER_GRACE (500 * MILLISECOND)
/* As it stops: for the relays to pass the last answers on, and for cancelled calls to end. */
#define LAST_ANSWERS_WAIT (200 * MILLISECOND)
#define CANCEL_WAIT (2 * SECOND)

struct rpc_server {
    struct rpc_server_config config;
    _Atomic bool is_guarded;
    _Atomic uint64_t guarded_at; /* When it gained tenants, until HANDED_OVER_GRACE is over. */

    struct tls_server tls;
    struct connection_table table;
    struct acceptor acceptor;

    struct http2_connections connections;
    struct budget budget;
    struct relay relays[MAX_RELAYS];
    size_t relay_count;
    size_t next_relay; /* For the acceptor's thread. */

    grpc_resource_quota *quota;
    struct call_set calls;
    uv_thread_t threads[MAX_THREADS];
    size_t thread_count;
    struct tag shutdown_tag;
    bool is_shut_down; /* Under the calls' lock. */
};

/* ---- gRPC's log ---- */

#if IS_NEWER_GRPC
void rpc_divert_log(void (*report)(const char *message))
{
    (void)report;
    /* With these, grpc_init would turn the log on again. Its traces show the tokens. */
    unsetenv("GRPC_VERBOSITY");
    unsetenv("GRPC_TRACE");
    silence_abseil();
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

/* ---- Setting up ---- */

static grpc_server *create_grpc_server(grpc_resource_quota *quota)
{
    grpc_arg args[] = {
        SHARED_ARGS,
        INTEGER_ARG(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        /* No limit: to answer a ping costs little, and gRPC's way of refusing one a great deal. */
        INTEGER_ARG(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),
        /* Above our own limit, which refuses a stream where gRPC's would leave it waiting. */
        INTEGER_ARG(GRPC_ARG_MAX_CONCURRENT_STREAMS, 2 * MAX_STREAMS),
#ifdef GRPC_ARG_ENABLE_DEADLINE_CHECKS
        INTEGER_ARG(GRPC_ARG_ENABLE_DEADLINE_CHECKS, 1),
#endif
        {.type = GRPC_ARG_POINTER,
         .key = GRPC_ARG_RESOURCE_QUOTA,
         .value.pointer = {quota, grpc_resource_quota_arg_vtable()}},
    };
    return grpc_server_create(&(grpc_channel_args){COUNT_OF(args), args}, NULL);
}

gpupool_error *rpc_server_new(const struct rpc_server_config *config, struct rpc_server **out)
{
    struct rpc_server *server = calloc(1, sizeof *server);
    if (!server)
        return error_no_memory();
    server->config = *config;
    tls_server_init(&server->tls);
    connection_table_init(&server->table, &server->config,
                          CAN_HAND_OVER ? HANDED_OVER_DESCRIPTORS : DESCRIPTORS_PER_CONNECTION);
    server->connections.table = &server->table;

    struct call_set *calls = &server->calls;
    calls->config = &server->config;
    calls->connections = &server->connections;
    uv_mutex_init(&calls->lock);
    uv_cond_init(&calls->changed);
    grpc_init();
    server->quota = grpc_resource_quota_create("gpupoold");
    calls->grpc = create_grpc_server(server->quota);
    calls->queue = grpc_completion_queue_create_for_next(NULL);
    grpc_server_register_completion_queue(calls->grpc, calls->queue, NULL);
    *out = server;
    return NULL;
}

gpupool_error *rpc_server_set_tls(struct rpc_server *server, const struct rpc_tls *tls)
{
    TRY(tls_server_set(&server->tls, tls));
    server->table.distrusts_peers = true;
    return NULL;
}

void rpc_server_set_guarded(struct rpc_server *server)
{
    server->table.distrusts_peers = true;
    if (!atomic_exchange(&server->is_guarded, true))
        server->guarded_at = monotonic_ns();
}

void rpc_server_set_room(struct rpc_server *server, size_t descriptors, uint64_t buffer_bytes)
{
    server->table.descriptor_room = descriptors;
    server->budget.room_bytes = buffer_bytes;
    /* Past its quota gRPC fails anyone's calls. So where there are tenants the quota is a last
     * resort, and the budget stops each of them long before. */
    uint64_t quota_bytes = server->is_guarded ? 4 * buffer_bytes : buffer_bytes;
    grpc_resource_quota_resize(server->quota, quota_bytes);
}

void rpc_server_listen(struct rpc_server *server, int fd)
{
    acceptor_listen(&server->acceptor, fd);
}

/* ---- Serving ---- */

static int serve_with_grpc(struct rpc_server *server, struct connection *connection)
{
    /* Only a relay can end TLS, or bound what a peer sends. */
    bool hands_over = CAN_HAND_OVER && !connection->uses_tls && !server->is_guarded;
    struct http2_connection *http2;
    int grpc_fd;
    int cause = http2_open(&server->connections, connection, hands_over, &http2, &grpc_fd);
    if (cause != 0)
        return cause;
    grpc_server_credentials *none = grpc_insecure_server_credentials_create();
    grpc_server_add_channel_from_fd(server->calls.grpc, grpc_fd, none);
    grpc_server_credentials_release(none);
    relay_add(&server->relays[server->next_relay], http2);
    server->next_relay = (server->next_relay + 1) % server->relay_count;
    return 0;
}

static int serve(void *context, struct connection *connection)
{
    struct rpc_server *server = context;
    const struct rpc_direct_hook *direct = &server->config.direct;
    if (connection->is_direct)
        return direct->serve(direct->context, &server->table, connection);
    return serve_with_grpc(server, connection);
}

static void complete_batches(void *queue)
{
    for (;;) {
        grpc_event event =
            grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return;
        struct tag *tag = event.tag;
        TAG_TAKEN(tag);
        tag->done(tag, event.success);
    }
}

gpupool_error *rpc_server_start(struct rpc_server *server)
{
    INVARIANT(server->thread_count == 0);
    size_t wanted = min_u64(max_u64(processor_count() / 2, 1), MAX_THREADS);
    for (; server->thread_count < wanted; server->thread_count++)
        if (uv_thread_create(&server->threads[server->thread_count], complete_batches,
                             server->calls.queue) != 0)
            break;
    if (server->thread_count == 0)
        return error_no_thread();
    grpc_server_start(server->calls.grpc);
    call_set_request_more(&server->calls);
    for (; server->relay_count < min_u64(wanted, MAX_RELAYS); server->relay_count++)
        TRY(relay_start(&server->relays[server->relay_count], &server->budget));
    return acceptor_start(&server->acceptor, &server->table, &server->tls,
                          (struct protocol){serve, server});
}

static void cancel_stalled_call(struct rpc_call *call)
{
    const gpupool_error *refusal = call->refusal;
    if (refusal)
        grpc_call_cancel_with_status(call->grpc, status_to_grpc(refusal->status), refusal->message,
                                     NULL);
    else
        grpc_call_cancel_with_status(call->grpc, GRPC_STATUS_DEADLINE_EXCEEDED,
                                     "the call made no progress for too long", NULL);
}

void rpc_server_tend(struct rpc_server *server, uint64_t limit)
{
    uint64_t now = server->config.clock();
    /* After a lack of memory there may be no call left whose end would ask for the next. */
    call_set_request_more(&server->calls);

    uint64_t guarded_at = server->guarded_at;
    if (guarded_at && monotonic_ns() - guarded_at > HANDED_OVER_GRACE) {
        server->guarded_at = 0;
        http2_shed_handed_over(&server->connections);
    }

    struct rpc_call *call;
    uv_mutex_lock(&server->calls.lock);
    LIST_FOREACH (call, &server->calls.calls, in_set) {
        uint64_t since = call->waiting_since;
        if (since && subtract_floor(now, since) > limit)
            cancel_stalled_call(call);
    }
    uv_mutex_unlock(&server->calls.lock);
}

void rpc_server_review(struct rpc_server *server)
{
    struct rpc_call *call;
    server->calls.review_count++;
    uv_mutex_lock(&server->calls.lock);
    LIST_FOREACH (call, &server->calls.calls, in_set)
        if (call->is_admitted && !call->is_cancelled)
            call_review(call);
    uv_mutex_unlock(&server->calls.lock);
    server->config.direct.review(server->config.direct.context);
}

/* ---- Stopping ---- */

void rpc_server_stop_accepting(struct rpc_server *server)
{
    acceptor_stop(&server->acceptor);
}

static void on_shut_down(struct tag *tag, bool succeeded)
{
    struct rpc_server *server = CONTAINER_OF(tag, struct rpc_server, shutdown_tag);
    (void)succeeded;
    uv_mutex_lock(&server->calls.lock);
    server->is_shut_down = true;
    uv_cond_broadcast(&server->calls.changed);
    uv_mutex_unlock(&server->calls.lock);
}

static bool has_no_calls(const struct rpc_server *server)
{
    INVARIANT(holds_mutex(&server->calls.lock));
    return server->calls.count == 0;
}

static bool has_stopped(const struct rpc_server *server)
{
    return has_no_calls(server) && server->is_shut_down;
}

/* False if the time ran out first. */
static bool wait_until(struct rpc_server *server, bool (*is_done)(const struct rpc_server *),
                       uint64_t timeout)
{
    uint64_t deadline = monotonic_ns() + timeout;
    uv_mutex_lock(&server->calls.lock);
    while (!is_done(server) && monotonic_ns() < deadline)
        uv_cond_timedwait(&server->calls.changed, &server->calls.lock,
                          subtract_floor(deadline, monotonic_ns()));
    bool result = is_done(server);
    uv_mutex_unlock(&server->calls.lock);
    return result;
}

bool rpc_server_stop(struct rpc_server *server, uint64_t grace)
{
    struct call_set *calls = &server->calls;
    rpc_server_stop_accepting(server);
    if (server->thread_count == 0)
        return true;
    uv_mutex_lock(&calls->lock);
    calls->is_stopping = true;
    uv_mutex_unlock(&calls->lock);

    server->shutdown_tag.done = on_shut_down;
    TAG_GIVEN(&server->shutdown_tag);
    grpc_server_shutdown_and_notify(calls->grpc, calls->queue, &server->shutdown_tag);
    (void)wait_until(server, has_no_calls, grace);
    /* This is needed with no call open too: an idle connection holds the shutdown up for seconds.
     */
    grpc_server_cancel_all_calls(calls->grpc);
    connection_table_wait_until_empty(&server->table, LAST_ANSWERS_WAIT);
    /* A send to a peer that is stopped ends only with its socket. */
    http2_hang_up_all(&server->connections);
    return wait_until(server, has_stopped, CANCEL_WAIT);
}

void rpc_server_free(struct rpc_server *server)
{
    if (!server)
        return;
    struct call_set *calls = &server->calls;
    INVARIANT(!server->acceptor.is_running && calls->count == 0);
    for (size_t i = 0; i < server->relay_count; i++)
        relay_stop(&server->relays[i]);
    INVARIANT(server->budget.held_bytes == 0 && RB_EMPTY(&server->connections.by_key));
    grpc_server_destroy(calls->grpc);
    grpc_completion_queue_shutdown(calls->queue);
    for (size_t i = 0; i < server->thread_count; i++)
        uv_thread_join(&server->threads[i]);
    for (size_t i = 0; i < server->relay_count; i++)
        relay_destroy(&server->relays[i]);
    grpc_completion_queue_destroy(calls->queue);
    grpc_resource_quota_unref(server->quota);
    grpc_shutdown();

    uv_cond_destroy(&calls->changed);
    uv_mutex_destroy(&calls->lock);
    connection_table_destroy(&server->table);
    tls_server_destroy(&server->tls);
    free(server);
}
