/* How a daemon connects to a vault, and becomes the one daemon that it serves. */
#pragma once

#include "common/base.h"
#include "common/error.h"
#include "server/vault/protocol.h"

#define SILENCE_STEP SECOND

/* Called after each step for which the vault is silent. An error ends the wait. */
typedef gpupool_error *silence_hook(uint64_t silence);

struct claim {
    const char *path;
    /* It takes each descriptor that the vault has. If it is NULL, the vault must be empty. */
    gpupool_error *(*take_item)(void *state, uint64_t key, uint64_t number, int descriptor);
    void *state;
    uint64_t timeout;
    silence_hook *on_silence; /* Or NULL. */

    /* The result. */
    int socket;
    uint64_t room;         /* How many descriptors the vault can keep. */
    uint64_t missed_count; /* Those that it has, and this process has no room for. */
};

/* NOT_FOUND if no vault listens there. */
gpupool_error *vault_claim(struct claim *claim);

/* Waits for a message. The errno is ETIMEDOUT if none comes in time. */
bool vault_await(int socket, uint64_t timeout, struct vault_message *out, int *out_descriptor);
