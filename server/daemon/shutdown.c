#include "server/daemon/shutdown.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/service/log.h"
#include "server/node/lifecycle.h"
#include "server/node/vault_status.h"

/* How long the calls in progress have to finish. */
#define STOP_GRACE SECOND

struct watchdog {
    uv_thread_t thread;
    sem_t has_stopped;
    int exit_status;
};

static void exit_if_overdue(void *argument)
{
    struct watchdog *watchdog = argument;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += STOP_LIMIT_SECONDS;
    while (sem_timedwait(&watchdog->has_stopped, &deadline) != 0) {
        if (errno == ETIMEDOUT) {
            log_warning("the driver does not answer, or a file system; exiting without it");
            _exit(watchdog->exit_status);
        }
    }
}

static _Noreturn void exit_at_once(struct daemon *daemon, int exit_status)
{
    listeners_close(&daemon->listeners);
    _exit(exit_status);
}

/* One that could not start has not changed the vault, or has restored all that was there. */
static bool leaves_state(const struct daemon *daemon, int exit_status)
{
    if (!daemon->node.deposits || daemon->node.is_drained)
        return false;
    return exit_status != EXIT_SUCCESS || node_vault_status(&daemon->node).holds_any;
}

/* It ends as a crash would, since the next daemon must cope with that anyway. */
static _Noreturn void leave_state(struct daemon *daemon, int exit_status)
{
    if (exit_status == EXIT_SUCCESS)
        log_info("leaving the state in the vault, for the next daemon");
    file_watcher_stop(&daemon->file_watcher);
    if (daemon->server)
        rpc_server_stop_accepting(daemon->server);
    exit_at_once(daemon, exit_status);
}

static void stop_parts(struct daemon *daemon, int exit_status)
{
    if (daemon->node.deposits)
        deposits_catch_up(daemon->node.deposits);
    if (leaves_state(daemon, exit_status))
        leave_state(daemon, exit_status);
    if (daemon->node.deposits)
        (void)deposits_discard(daemon->node.deposits);
    node_begin_stop(&daemon->node);
    file_watcher_stop(&daemon->file_watcher);
    if (daemon->server)
        rpc_server_stop_accepting(daemon->server);
    listeners_stop(&daemon->listeners);
    direct_begin_stop(daemon->direct, STOP_GRACE);
    if ((daemon->server && !rpc_server_stop(daemon->server, STOP_GRACE)) ||
        !direct_await_stop(daemon->direct)) {
        log_warning("a call is stuck on the driver; exiting without it");
        exit_at_once(daemon, exit_status);
    }
    http_stop(daemon->http);
    listeners_close(&daemon->http_listeners);
    map_sockets_close(daemon->map_sockets);
    node_destroy(&daemon->node);
    deposits_close(daemon->node.deposits);
    direct_free(daemon->direct);
    rpc_server_free(daemon->server);
    listeners_close(&daemon->listeners);
}

void daemon_stop(struct daemon *daemon, int exit_status)
{
    struct watchdog watchdog = {.exit_status = exit_status};
    sem_init(&watchdog.has_stopped, 0, 0);
    /* Where threads cannot start, gRPC waits for ever for those that it believes it has. */
    if (uv_thread_create(&watchdog.thread, exit_if_overdue, &watchdog) != 0) {
        file_watcher_stop(&daemon->file_watcher);
        exit_at_once(daemon, exit_status);
    }
    stop_parts(daemon, exit_status);
    sem_post(&watchdog.has_stopped);
    uv_thread_join(&watchdog.thread);
    sem_destroy(&watchdog.has_stopped);
    access_free(daemon->access);
    log_stop();
}
