#include "server/device/workers.h"

static void work(void *argument)
{
    struct worker *self = argument;
    struct workers *workers = self->workers;
    uv_mutex_lock(&workers->lock);
    for (;;) {
        struct fair_queue_item *item = fair_queue_take(&workers->queue);
        if (item) {
            struct task *task = CONTAINER_OF(item, struct task, in_queue);
            uv_mutex_unlock(&workers->lock);
            progress_begin(&self->progress);
            task->run(task);
            progress_end();
            uv_mutex_lock(&workers->lock);
        } else if (workers->is_stopping) {
            break;
        } else {
            uv_cond_wait(&workers->wake, &workers->lock);
        }
    }
    uv_mutex_unlock(&workers->lock);
}

gpupool_error *workers_start(struct workers *workers, size_t count)
{
    INVARIANT(count <= WORKER_COUNT);
    *workers = (struct workers){0};
    uv_mutex_init(&workers->lock);
    uv_cond_init(&workers->wake);
    for (; workers->thread_count < count; workers->thread_count++) {
        struct worker *worker = &workers->threads[workers->thread_count];
        worker->workers = workers;
        if (uv_thread_create(&worker->thread, work, worker) != 0)
            return error_no_thread();
    }
    return NULL;
}

void workers_submit(struct workers *workers, struct task *task)
{
    INVARIANT(task->run && workers->thread_count > 0);
    uv_mutex_lock(&workers->lock);
    fair_queue_add(&workers->queue, &task->in_queue);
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
        uv_thread_join(&workers->threads[i].thread);
    INVARIANT(!workers->queue.first_line);
    uv_cond_destroy(&workers->wake);
    uv_mutex_destroy(&workers->lock);
}
