/* Starting, waking and ending a server's threads. Each holds the client's lock except while it
 * waits or makes a call, so whoever has the lock can give it work and wake it. */
#pragma once

#include "client/src/base/state.h"

void background_init(struct background *background);
void background_destroy(struct background *background);

/* ---- With the lock held ---- */

static inline bool background_is_alive(const struct background *background)
{
    return background->is_started && !background->has_ended;
}

/* Has a thread call run(server), unless it is alive already. */
gpupool_error *background_start(struct background *background, void *(*run)(void *),
                                struct server *server);
void background_wake(struct background *background);
/* Wakes it only if it would otherwise sleep past that time. */
void background_wake_by(struct background *background, uint64_t time);

/* ---- On the thread itself, with the lock held ---- */

/* False once the client closes, or the server has left and has no lease. The thread must end then,
 * and not take the lock again. */
bool background_goes_on(struct background *background, const struct server *server);
void background_wait(struct background *background, struct server *server, uint64_t until);

/* ---- Without the lock, or with it if the thread has ended ---- */

void background_join(struct background *background);
