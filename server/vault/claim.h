/* How a daemon connects to a vault, and becomes the one daemon that it serves. */
#pragma once

#include "common/error.h"
#include "server/vault/protocol.h"

struct claim {
    const char *path;
    /* It takes each descriptor that the vault has. If it is NULL, the vault must be empty. */
    gpupool_error *(*take_item)(void *state, uint64_t key, uint64_t number, int descriptor);
    void *state;
    uint64_t timeout;

    /* The result. */
    int socket;
    uint64_t room;         /* How many descriptors the vault can keep. */
    uint64_t missed_count; /* Those that it has, and this process has no room for. */
};

/* NOT_FOUND if no vault listens there. */
gpupool_error *vault_claim(struct claim *claim);

/* Waits for a message. The errno is ETIMEDOUT if none comes in time. */
bool vault_await(int socket, uint64_t timeout, struct vault_message *out, int *out_descriptor);
