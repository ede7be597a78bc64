#include "server/device/workers.h"

static void work(void *argument)
{
    struct workers *workers = argument;
    uv_mutex_lock(&workers->lock);
    for (;;) {
        struct task *task = STAILQ_FIRST(&workers->queue);
        if (task) {
            STAILQ_REMOVE_HEAD(&workers->queue, in_queue);
            uv_mutex_unlock(&workers->lock);
            task->run(task);
            uv_mutex_lock(&workers->lock);
        } else if (workers->is_stopping) {
            break;
        } else {
            uv_cond_wait(&workers->wake, &workers->lock);
        }
    }
    uv_mutex_unlock(&workers->lock);
}

gpupool_error *workers_start(struct workers *workers)
{
    *workers = (struct workers){0};
    uv_mutex_init(&workers->lock);
    uv_cond_init(&workers->wake);
    STAILQ_INIT(&workers->queue);
    for (; workers->thread_count < WORKER_COUNT; workers->thread_count++)
        if (uv_thread_create(&workers->threads[workers->thread_count], work, workers) != 0)
            return error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot start a thread");
    return NULL;
}

void workers_submit(struct workers *workers, struct task *task)
{
    uv_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->queue, task, in_queue);
    uv_mutex_unlock(&workers->lock);
    uv_cond_signal(&workers->wake);
}

void workers_stop(struct workers *workers)
{
    uv_mutex_lock(&workers->lock);
    workers->is_stopping = true;
    uv_cond_broadcast(&workers->wake);
    uv_mutex_unlock(&workers->lock);
    for (size_t i = 0; i < workers->thread_count; i++)
        uv_thread_join(&workers->threads[i]);
    uv_cond_destroy(&workers->wake);
    uv_mutex_destroy(&workers->lock);
}
