#include "client/dra/chore.h"

#include <pthread.h>

#include "common/service/log.h"

static void rest(struct chore *chore, uint64_t duration)
{
    uint64_t then = monotonic_ns() + duration;
    struct timespec end = {(time_t)(then / SECOND), (long)(then % SECOND)};
    sem_clockwait(&chore->hurry, CLOCK_MONOTONIC, &end);
    while (sem_trywait(&chore->hurry) == 0)
        continue;
}

static _Noreturn void *repeat(void *argument)
{
    struct chore *chore = argument;
    enum status logged = STATUS_OK;
    for (uint64_t logged_at = 0;;) {
        gpupool_error *error = chore->run(chore->state);
        if (error && (error->status != logged || monotonic_ns() - logged_at > HOUR)) {
            log_warning("%s: %s", chore->failure, error->message);
            logged_at = monotonic_ns();
        }
        logged = error ? error->status : STATUS_OK;
        error_free(error);
        rest(chore, logged == STATUS_OK ? chore->period : chore->period_after_failure);
    }
}

gpupool_error *chore_start(struct chore *chore)
{
    pthread_t thread;
    sem_init(&chore->hurry, 0, 0);
    if (pthread_create(&thread, NULL, repeat, chore) != 0)
        return error_no_thread();
    pthread_detach(thread);
    return NULL;
}

void chore_hurry(struct chore *chore)
{
    sem_post(&chore->hurry);
}
