/* Threads that run tasks. A task gets an idle thread or a new one, and waits for its turn only if
 * the crew has as many as it may. Threads stay until the crew is destroyed. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "common/base.h"
#include "common/error.h"

struct task {
    void (*run)(struct task *task);
    bool is_waiting; /* The crew's lock guards this and the next. */
    TAILQ_ENTRY(task) in_crew;
};

struct crew {
    size_t most_threads;

    pthread_mutex_t lock; /* It guards the rest, and nothing is taken under it. */
    pthread_cond_t has_work;
    TAILQ_HEAD(, task) tasks;
    size_t task_count;
    pthread_t *threads;
    size_t thread_count, busy_count;
    bool is_ending;
};

void crew_init(struct crew *crew, size_t most_threads);
/* Waits for all its tasks. */
void crew_destroy(struct crew *crew);

/* It fails only if there is no thread at all, and none can be started. */
gpupool_error *crew_submit(struct crew *crew, struct task *task);
/* Takes a task back, unless a thread has taken it first. */
bool crew_withdraw(struct crew *crew, struct task *task);
