/* A few threads that run tasks. A transfer's task moves one piece and then submits itself again,
 * so long transfers take turns with short ones, and tenants with each other. */
#pragma once

#include <uv.h>

#include "server/backend/backend.h"
#include "server/backend/progress.h"
#include "server/base/fair_queue.h"

/* The backend's other thread is the device's own. */
enum { WORKER_COUNT = BACKEND_THREADS - 1 };

struct task {
    struct fair_queue_item in_queue;
    void (*run)(struct task *task);
};

struct worker {
    struct workers *workers;
    uv_thread_t thread;
    struct progress progress;
};

struct workers {
    uv_mutex_t lock;
    uv_cond_t wake;
    struct fair_queue queue;
    struct worker threads[WORKER_COUNT];
    size_t thread_count;
    bool is_stopping;
};

/* Starts at most WORKER_COUNT. Needs workers_stop after a failure too. */
gpupool_error *workers_start(struct workers *workers, size_t count);
void workers_submit(struct workers *workers, struct task *task);

/* Runs what is queued, then joins the threads. */
void workers_stop(struct workers *workers);
