/* A vault at work: which daemon it serves, what that asks, and how long it waits for the next. */
#pragma once

#include <poll.h>

#include "server/vault/program/shelf.h"
#include "server/vault/protocol.h"

/* A connection of a daemon. Each descriptor is -1 if there is none. */
struct visitor {
    int socket;
    int process; /* A pidfd. */
    int pid;     /* 0 if it is in another pid namespace. */
};

struct vault {
    struct shelf shelf;
    uint64_t room, keep;
    int listener;

    /* The one that it serves. Its process is watched for longer than its socket, since a GPU may
     * go on writing for it until it has exited. */
    struct visitor daemon;
    bool is_listing;
    struct item *last_listed;

    /* The next one, until it is answered. More wait in the listener's queue. */
    struct visitor newcomer;
    uint64_t newcomer_deadline; /* For its claim. 0 once that has come. */

    bool has_new_state; /* The daemon has changed something, so its going restarts --keep. */
    uint64_t frees_at;  /* UINT64_MAX while --keep is suspended. */
};

void vault_init(struct vault *vault, int listener, uint64_t room, uint64_t keep);
/* Closes all that it has but the listener. */
void vault_destroy(struct vault *vault);

enum { VAULT_WATCHED = 4 };

/* Fills in what to wait for, and returns when vault_step is due in any case. */
uint64_t vault_watch(const struct vault *vault, struct pollfd out[VAULT_WATCHED]);
/* Does all that can be done without waiting. */
void vault_step(struct vault *vault, uint64_t now);
