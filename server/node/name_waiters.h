/* The calls that wait for a name. They hold no thread of their own. One thread tries them again
 * whenever something may have changed, one call at a time and with the tenants taking turns, so
 * that a crowd of waiters with large replies keeps nobody else waiting. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "server/node/caller.h"

/* It starts a block from malloc, which is freed once the call has been answered. */
struct name_waiter {
    /* Called with no lock held. It gives true once it has answered the call. */
    bool (*try_again)(struct name_waiter *waiter);
    TAILQ_ENTRY(name_waiter) in_queue;
};

/* Only the thread takes anything out, so what it has in hand lasts while it drops the lock. */
struct name_waiters {
    uv_mutex_t lock; /* Never held while a call is tried or answered. */
    uv_cond_t has_work, is_settled;
    TAILQ_HEAD(, waiter_queue) queues; /* In the order of their turns. */
    uv_thread_t thread;                /* It starts with the first waiter. */
    bool has_thread, is_busy, is_stopping;
};

void name_waiters_init(struct name_waiters *waiters);
/* No call may be waiting. */
void name_waiters_destroy(struct name_waiters *waiters);

/* Takes the waiter, unless it fails. The tenant is that of the lease. */
gpupool_error *name_waiters_add(struct name_waiters *waiters, const struct tenant *tenant,
                                struct name_waiter *waiter);

/* Ends the call of a seal that has succeeded, once each of the tenant's waiters has been tried
 * again. So a name with no linger reaches those who waited for it before its writer can let go. */
void name_waiters_finish_seal(struct name_waiters *waiters, const struct tenant *tenant,
                              const struct caller *caller);

/* Has every waiter tried again soon. */
void name_waiters_retry(struct name_waiters *waiters);
/* Returns once every try that is due has been made. */
void name_waiters_settle(struct name_waiters *waiters);
