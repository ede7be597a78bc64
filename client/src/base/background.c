#include "client/src/base/background.h"

#include "common/signals.h"

void background_init(struct background *background)
{
    condition_init(&background->wake);
}

void background_destroy(struct background *background)
{
    INVARIANT(!background->is_started);
    pthread_cond_destroy(&background->wake);
}

gpupool_error *background_start(struct background *background, void *(*run)(void *),
                                struct server *server)
{
    INVARIANT(client_is_locked(server->client));
    if (background_is_alive(background))
        return NULL;
    background_join(background);
    sigset_t previous = signals_block_all();
    background->is_started = pthread_create(&background->thread, NULL, run, server) == 0;
    signals_restore(&previous);
    if (!background->is_started)
        return error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot start a thread");
    return NULL;
}

void background_wake(struct background *background)
{
    pthread_cond_signal(&background->wake);
}

void background_wake_by(struct background *background, uint64_t time)
{
    if (background->wakes_at > time)
        background_wake(background);
}

bool background_goes_on(struct background *background, const struct server *server)
{
    INVARIANT(client_is_locked(server->client));
    INVARIANT(is_on_thread(background->thread));
    background->has_ended =
        server->client->is_closing || (server->has_left && LIST_EMPTY(&server->leases));
    return !background->has_ended;
}

void background_wait(struct background *background, struct server *server, uint64_t until)
{
    INVARIANT(is_on_thread(background->thread));
    background->wakes_at = until;
    client_wait(server->client, &background->wake, until);
}

void background_join(struct background *background)
{
    if (!background->is_started)
        return;
    INVARIANT(!is_on_thread(background->thread));
    pthread_join(background->thread, NULL);
    background->is_started = false;
    background->has_ended = false;
}
