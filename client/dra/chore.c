#include "client/dra/chore.h"

#include <pthread.h>

#include "common/service/log.h"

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
        uint64_t rest = logged == STATUS_OK ? chore->period : chore->period_after_failure;
        bell_wait(&chore->hurry, monotonic_ns() + rest);
    }
}

gpupool_error *chore_start(struct chore *chore)
{
    pthread_t thread;
    bell_init(&chore->hurry);
    if (pthread_create(&thread, NULL, repeat, chore) != 0)
        return error_no_thread();
    pthread_detach(thread);
    return NULL;
}

void chore_hurry(struct chore *chore)
{
    bell_ring(&chore->hurry);
}
