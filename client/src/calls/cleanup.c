#include "client/src/calls/cleanup.h"

#include "client/src/base/background.h"
#include "client/src/calls/frees.h"
#include "client/src/calls/ordering.h"

/* After a failure, so that a server that is down is not called in a tight loop. */
#define RETRY_WAIT (250 * MILLISECOND)

static void *run_cleanup(void *argument)
{
    struct server *server = argument;
    uint64_t retry_at = 0;
    client_lock(server->client);
    while (background_goes_on(&server->cleanup_thread, server)) {
        uint64_t now = monotonic_ns(), frees_at = frees_next_check(server, now);
        struct change *change = changes_first_to_clean_up(server);
        if (frees_at <= now) {
            error_free(frees_send(server));
        } else if (change && retry_at <= now) {
            /* So that one that is stuck keeps no other waiting. */
            changes_move_to_end(server, change);
            gpupool_error *error = ordering_clean_up(server, change);
            if (error)
                retry_at = monotonic_ns() + RETRY_WAIT;
            error_free(error);
        } else {
            uint64_t changes_at = change ? retry_at : now + HOUR;
            background_wait(&server->cleanup_thread, server, min_u64(frees_at, changes_at));
        }
    }
    client_unlock(server->client);
    return NULL;
}

gpupool_error *cleanup_start(struct server *server)
{
    if (server->client->is_closing)
        return NULL;
    return background_start(&server->cleanup_thread, run_cleanup, server);
}
