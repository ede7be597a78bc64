#include "server/daemon/main_loop.h"

#include <signal.h>
#include <string.h>

#include "common/service/log.h"
#include "common/service/notify.h"
#include "common/text.h"
#include "common/units.h"
#include "server/daemon/shutdown.h"
#include "server/node/drain.h"
#include "server/node/lifecycle.h"
#include "server/node/vault_status.h"

enum { TICK_MS = 100, TICKS_PER_SECOND = 1000 / TICK_MS };

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

struct main_loop {
    uv_loop_t uv;
    struct daemon *daemon;
    uint64_t tick_count;
    uint64_t reviewed_removals;      /* Of leases' tokens. */
    uint64_t drain_deadline;         /* 0 until it drains. */
    char shortfall[SHORTFALL_BYTES]; /* The vault's, as last reported. */
};

static void stop_if_drained(struct main_loop *loop)
{
    struct vault_status vault = node_vault_status(&loop->daemon->node);
    if (holdings_are_empty(node_count_holdings(&loop->daemon->node)))
        log_info("stopping, since nothing is held any more");
    else if (vault_holds_all(&vault))
        log_info("stopping, since the vault now holds all that is left");
    else if (monotonic_ns() >= loop->drain_deadline)
        log_info("stopping, since the time to drain is up");
    else
        return;
    uv_stop(&loop->uv);
}

/* A package's upgrade goes by the status that systemd has. */
static void report_vault(struct main_loop *loop, bool is_first)
{
    struct vault_status status = node_vault_status(&loop->daemon->node);
    if (!status.is_configured || (!is_first && strcmp(status.shortfall, loop->shortfall) == 0))
        return;
    text_copy(loop->shortfall, sizeof loop->shortfall, status.shortfall);
    if (vault_holds_all(&status)) {
        log_event("vault_holds_all", NULL, 0);
        notify_systemd("STATUS=All state is in the vault");
    } else {
        log_event("vault_shortfall", &(struct log_field){"message", status.shortfall, 0}, 1);
        notify_systemd("STATUS=A restart would lose state: %s",
                       text_escaped(status.shortfall).text);
    }
}

/* A guest's watches and streams end with its lease. */
static void dismiss_guests(struct main_loop *loop)
{
    uint64_t removals = access_guests(loop->daemon->access)->removal_count;
    if (removals != loop->reviewed_removals)
        rpc_server_review(loop->daemon->server);
    loop->reviewed_removals = removals;
}

static void on_tick(uv_timer_t *timer)
{
    struct main_loop *loop = timer->data;
    node_tick(&loop->daemon->node);
    report_vault(loop, false);
    dismiss_guests(loop);
    loop->tick_count++;
    if (loop->tick_count % TICKS_PER_SECOND == 0) {
        daemon_share_out_room(loop->daemon);
        rpc_server_tend(loop->daemon->server, STALL_LIMIT);
    }
    if (loop->daemon->node.is_drained) {
        notify_systemd("STOPPING=1");
        log_info("stopping, since an admin has drained the daemon");
        uv_stop(&loop->uv);
    } else if (loop->drain_deadline) {
        stop_if_drained(loop);
    }
}

static void begin_drain(struct main_loop *loop, uint64_t timeout)
{
    node_begin_drain(&loop->daemon->node);
    loop->drain_deadline = add_ceiling(monotonic_ns(), timeout);
    log_info("draining on SIGTERM, for up to %s", format_duration(timeout).text);
    /* Or systemd would kill it after its own timeout. */
    notify_systemd("EXTEND_TIMEOUT_USEC=%" PRIu64,
                   add_ceiling(timeout, 2 * SECOND * STOP_LIMIT_SECONDS) / 1000);
}

static void on_signal(uv_signal_t *watcher, int number)
{
    struct main_loop *loop = watcher->data;
    if (number == SIGHUP) {
        file_watcher_reload(&loop->daemon->file_watcher);
        return;
    }
    notify_systemd("STOPPING=1");
    uint64_t drain_timeout = loop->daemon->reloader.drain_timeout;
    struct vault_status vault = node_vault_status(&loop->daemon->node);
    if (number == SIGTERM && drain_timeout && !loop->drain_deadline && !vault_holds_all(&vault)) {
        begin_drain(loop, drain_timeout);
        return;
    }
    log_info("stopping on %s", number == SIGTERM ? "SIGTERM" : "SIGINT");
    uv_stop(&loop->uv);
}

static void close_handle(uv_handle_t *handle, void *unused)
{
    (void)unused;
    uv_close(handle, NULL);
}

static void mask_signals(int how)
{
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(handled_signals); i++)
        sigaddset(&signals, handled_signals[i]);
    pthread_sigmask(how, &signals, NULL);
}

void main_loop_block_signals(void)
{
    mask_signals(SIG_BLOCK);
}

gpupool_error *main_loop_run(struct daemon *daemon)
{
    struct main_loop loop = {.daemon = daemon};
    uv_timer_t timer = {.data = &loop};
    uv_signal_t watchers[COUNT_OF(handled_signals)];
    int result = uv_loop_init(&loop.uv);
    if (result != 0)
        return error_new(STATUS_INTERNAL, "cannot start the event loop: %s", uv_strerror(result));
    uv_timer_init(&loop.uv, &timer);
    uv_timer_start(&timer, on_tick, TICK_MS, TICK_MS);
    for (size_t i = 0; i < COUNT_OF(watchers); i++) {
        uv_signal_init(&loop.uv, &watchers[i]);
        watchers[i].data = &loop;
        uv_signal_start(&watchers[i], on_signal, handled_signals[i]);
    }

    report_vault(&loop, true);
    log_info("gpupoold " PROJECT_VERSION " is ready");
    notify_systemd("READY=1");
    mask_signals(SIG_UNBLOCK);
    uv_run(&loop.uv, UV_RUN_DEFAULT);
    mask_signals(SIG_BLOCK);

    uv_walk(&loop.uv, close_handle, NULL);
    uv_run(&loop.uv, UV_RUN_DEFAULT);
    uv_loop_close(&loop.uv);
    return NULL;
}
