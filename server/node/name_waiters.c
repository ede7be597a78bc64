#include "server/node/name_waiters.h"

#include <stdlib.h>

#include "common/signals.h"

/* A call of SealName that is yet to be answered. */
struct seal {
    struct caller caller;
    SLIST_ENTRY(seal) in_queue;
};
SLIST_HEAD(seals, seal);

/* One tenant's waiters, in the order of their arrival. A round tries each of them once. */
struct waiter_queue {
    const struct tenant *tenant;
    TAILQ_HEAD(waiter_list, name_waiter) list;
    struct name_waiter *next,
        *last; /* What is left of this round. `next` is NULL between rounds. */
    bool needs_round;
    struct seals seals_of_this_round, seals_of_next_round;
    TAILQ_ENTRY(waiter_queue) in_turns;
};

/* ---- The thread ---- */

static void begin_round(struct waiter_queue *queue)
{
    INVARIANT(SLIST_EMPTY(&queue->seals_of_this_round));
    queue->needs_round = false;
    queue->next = TAILQ_FIRST(&queue->list);
    queue->last = TAILQ_LAST(&queue->list, waiter_list);
    queue->seals_of_this_round = queue->seals_of_next_round;
    SLIST_INIT(&queue->seals_of_next_round);
}

static void try_next(struct name_waiters *waiters, struct waiter_queue *queue)
{
    struct name_waiter *waiter = queue->next;
    uv_mutex_unlock(&waiters->lock);
    bool is_answered = waiter->try_again(waiter);
    uv_mutex_lock(&waiters->lock);
    if (waiter == queue->last)
        queue->next = NULL;
    else
        queue->next = TAILQ_NEXT(waiter, in_queue);
    if (is_answered) {
        TAILQ_REMOVE(&queue->list, waiter, in_queue);
        free(waiter);
    }
}

static void end_round(struct name_waiters *waiters, struct waiter_queue *queue)
{
    uv_mutex_unlock(&waiters->lock);
    while (!SLIST_EMPTY(&queue->seals_of_this_round)) {
        struct seal *seal = SLIST_FIRST(&queue->seals_of_this_round);
        SLIST_REMOVE_HEAD(&queue->seals_of_this_round, in_queue);
        caller_finish(&seal->caller, NULL, NULL);
        free(seal);
    }
    uv_mutex_lock(&waiters->lock);
}

static void take_turn(struct name_waiters *waiters, struct waiter_queue *queue)
{
    INVARIANT(holds_mutex(&waiters->lock) && is_on_thread(waiters->thread));
    if (!queue->next)
        begin_round(queue);
    if (queue->next)
        try_next(waiters, queue);
    if (!queue->next)
        end_round(waiters, queue);
    TAILQ_REMOVE(&waiters->queues, queue, in_turns);
    if (TAILQ_EMPTY(&queue->list) && !queue->needs_round)
        free(queue);
    else
        TAILQ_INSERT_TAIL(&waiters->queues, queue, in_turns);
}

static struct waiter_queue *first_with_work(const struct name_waiters *waiters)
{
    struct waiter_queue *queue = TAILQ_FIRST(&waiters->queues);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it loses track of TAILQ_REMOVE. */
    while (queue && !queue->next && !queue->needs_round)
        queue = TAILQ_NEXT(queue, in_turns);
    return queue;
}

static void serve(void *argument)
{
    struct name_waiters *waiters = argument;
    uv_mutex_lock(&waiters->lock);
    for (;;) {
        struct waiter_queue *queue = first_with_work(waiters);
        if (queue) {
            take_turn(waiters, queue);
            continue;
        }
        waiters->is_busy = false;
        uv_cond_broadcast(&waiters->is_settled);
        if (waiters->is_stopping)
            break;
        uv_cond_wait(&waiters->has_work, &waiters->lock);
    }
    uv_mutex_unlock(&waiters->lock);
}

/* ---- Other threads ---- */

static gpupool_error *require_thread(struct name_waiters *waiters)
{
    if (waiters->has_thread)
        return NULL;
    sigset_t previous = signals_block_all();
    waiters->has_thread = uv_thread_create(&waiters->thread, serve, waiters) == 0;
    signals_restore(&previous);
    if (!waiters->has_thread)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the server cannot start a thread for calls that wait; see its ulimit -u");
    return NULL;
}

static struct waiter_queue *queue_of(struct name_waiters *waiters, const struct tenant *tenant)
{
    INVARIANT(holds_mutex(&waiters->lock));
    struct waiter_queue *queue = TAILQ_FIRST(&waiters->queues);
    while (queue && queue->tenant != tenant)
        queue = TAILQ_NEXT(queue, in_turns);
    return queue;
}

static void ask_for_round(struct name_waiters *waiters, struct waiter_queue *queue)
{
    INVARIANT(holds_mutex(&waiters->lock) && waiters->has_thread);
    queue->needs_round = true;
    waiters->is_busy = true;
    uv_cond_signal(&waiters->has_work);
}

static gpupool_error *enqueue(struct name_waiters *waiters, const struct tenant *tenant,
                              struct name_waiter *waiter)
{
    TRY(require_thread(waiters));
    struct waiter_queue *queue = queue_of(waiters, tenant);
    if (!queue) {
        queue = calloc(1, sizeof *queue);
        if (!queue)
            return error_no_memory();
        queue->tenant = tenant;
        TAILQ_INIT(&queue->list);
        TAILQ_INSERT_TAIL(&waiters->queues, queue, in_turns);
    }
    TAILQ_INSERT_TAIL(&queue->list, waiter, in_queue);
    /* The name may have been sealed since the call's first try. */
    ask_for_round(waiters, queue);
    return NULL;
}

gpupool_error *name_waiters_add(struct name_waiters *waiters, const struct tenant *tenant,
                                struct name_waiter *waiter)
{
    uv_mutex_lock(&waiters->lock);
    gpupool_error *error = enqueue(waiters, tenant, waiter);
    uv_mutex_unlock(&waiters->lock);
    return error;
}

void name_waiters_finish_seal(struct name_waiters *waiters, const struct tenant *tenant,
                              const struct caller *caller)
{
    struct seal *seal = NULL;
    uv_mutex_lock(&waiters->lock);
    struct waiter_queue *queue = queue_of(waiters, tenant);
    if (queue)
        seal = malloc(sizeof *seal);
    if (seal) {
        seal->caller = *caller;
        SLIST_INSERT_HEAD(&queue->seals_of_next_round, seal, in_queue);
        ask_for_round(waiters, queue);
    }
    uv_mutex_unlock(&waiters->lock);
    if (!seal)
        caller_finish(caller, NULL, NULL);
}

void name_waiters_retry(struct name_waiters *waiters)
{
    struct waiter_queue *queue;
    uv_mutex_lock(&waiters->lock);
    TAILQ_FOREACH (queue, &waiters->queues, in_turns)
        ask_for_round(waiters, queue);
    uv_mutex_unlock(&waiters->lock);
}

void name_waiters_settle(struct name_waiters *waiters)
{
    uv_mutex_lock(&waiters->lock);
    while (waiters->is_busy)
        uv_cond_wait(&waiters->is_settled, &waiters->lock);
    uv_mutex_unlock(&waiters->lock);
}

void name_waiters_init(struct name_waiters *waiters)
{
    *waiters = (struct name_waiters){0};
    uv_mutex_init(&waiters->lock);
    uv_cond_init(&waiters->has_work);
    uv_cond_init(&waiters->is_settled);
    TAILQ_INIT(&waiters->queues);
}

void name_waiters_destroy(struct name_waiters *waiters)
{
    uv_mutex_lock(&waiters->lock);
    waiters->is_stopping = true;
    uv_cond_signal(&waiters->has_work);
    uv_mutex_unlock(&waiters->lock);
    if (waiters->has_thread)
        uv_thread_join(&waiters->thread);
    INVARIANT(TAILQ_EMPTY(&waiters->queues));
    uv_cond_destroy(&waiters->is_settled);
    uv_cond_destroy(&waiters->has_work);
    uv_mutex_destroy(&waiters->lock);
}
