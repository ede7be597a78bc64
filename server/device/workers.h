/* The threads that move one device's bytes. A task does one piece and then submits itself again,
 * so long transfers take turns with short ones. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "server/backend/backend.h"

/* The backend's other thread is the device's own. */
enum { WORKER_COUNT = BACKEND_THREADS - 1 };

struct task {
    void (*run)(struct task *task);
    STAILQ_ENTRY(task) in_queue;
};

struct workers {
    uv_mutex_t lock;
    uv_cond_t wake;
    STAILQ_HEAD(, task) queue;
    uv_thread_t threads[WORKER_COUNT];
    size_t thread_count;
    bool is_stopping;
};

/* Needs workers_stop after a failure too. */
gpupool_error *workers_start(struct workers *workers);
void workers_submit(struct workers *workers, struct task *task);

/* Runs what is queued, then joins the threads. */
void workers_stop(struct workers *workers);
