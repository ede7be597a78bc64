#include "client/src/cache/crew.h"

#include <stdlib.h>

#include "common/signals.h"

void crew_init(struct crew *crew, size_t most_threads)
{
    *crew = (struct crew){.most_threads = most_threads};
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->has_work, NULL);
    TAILQ_INIT(&crew->tasks);
}

void crew_destroy(struct crew *crew)
{
    pthread_mutex_lock(&crew->lock);
    crew->is_ending = true;
    pthread_cond_broadcast(&crew->has_work);
    pthread_mutex_unlock(&crew->lock);
    for (size_t i = 0; i < crew->thread_count; i++)
        pthread_join(crew->threads[i], NULL);
    INVARIANT(crew->task_count == 0);
    free(crew->threads);
    pthread_cond_destroy(&crew->has_work);
    pthread_mutex_destroy(&crew->lock);
}

static void remove_task(struct crew *crew, struct task *task)
{
    TAILQ_REMOVE(&crew->tasks, task, in_crew);
    SUBTRACT(crew->task_count, 1);
    task->is_waiting = false;
}

static void *work(void *argument)
{
    struct crew *crew = argument;
    pthread_mutex_lock(&crew->lock);
    while (crew->task_count > 0 || !crew->is_ending) {
        struct task *task = TAILQ_FIRST(&crew->tasks);
        if (!task) {
            pthread_cond_wait(&crew->has_work, &crew->lock);
            continue;
        }
        remove_task(crew, task);
        crew->busy_count++;
        pthread_mutex_unlock(&crew->lock);
        task->run(task);
        pthread_mutex_lock(&crew->lock);
        SUBTRACT(crew->busy_count, 1);
    }
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

static void try_to_grow(struct crew *crew)
{
    pthread_t *threads = reallocarray(crew->threads, crew->thread_count + 1, sizeof *threads);
    if (!threads)
        return;
    crew->threads = threads;
    sigset_t previous = signals_block_all();
    if (pthread_create(&threads[crew->thread_count], NULL, work, crew) == 0)
        crew->thread_count++;
    signals_restore(&previous);
}

gpupool_error *crew_submit(struct crew *crew, struct task *task)
{
    pthread_mutex_lock(&crew->lock);
    INVARIANT(!crew->is_ending);
    bool has_idle_thread = crew->busy_count + crew->task_count < crew->thread_count;
    if (!has_idle_thread && crew->thread_count < crew->most_threads)
        try_to_grow(crew);
    bool has_thread = crew->thread_count > 0;
    if (has_thread) {
        task->is_waiting = true;
        TAILQ_INSERT_TAIL(&crew->tasks, task, in_crew);
        crew->task_count++;
    }
    pthread_mutex_unlock(&crew->lock);
    if (!has_thread)
        return error_no_thread();
    pthread_cond_signal(&crew->has_work);
    return NULL;
}

bool crew_withdraw(struct crew *crew, struct task *task)
{
    pthread_mutex_lock(&crew->lock);
    bool was_waiting = task->is_waiting;
    if (was_waiting)
        remove_task(crew, task);
    pthread_mutex_unlock(&crew->lock);
    return was_waiting;
}
