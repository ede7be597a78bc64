/* Keeps the running daemon in step with its files. For one thread at a time. */
#pragma once

#include "common/rpc/server.h"
#include "server/config/config.h"
#include "server/trust/access.h"

struct reloader {
    const struct options *flags;
    struct options at_start;
    struct config *config;          /* The last that was good. */
    _Atomic uint64_t drain_timeout; /* Its setting, for any thread. */
    struct watched_files files;
    struct access *access;
    struct rpc_server *server;

    gpupool_error *failure; /* Of the last attempt, which has been logged. */
    uint64_t tried_at;
    uint64_t logged_expiry; /* The end of the last certificate whose end has been logged. */
};

/* Loads the first config. The flags outlast the reloader. */
gpupool_error *reloader_init(struct reloader *reloader, const struct options *flags);
void reloader_destroy(struct reloader *reloader);

/* Puts the first config into effect, before the server listens. */
gpupool_error *reloader_start(struct reloader *reloader, struct access *access,
                              struct rpc_server *server);

/* Reads the files now, and logs what came of it. */
void reloader_reload(struct reloader *reloader);

/* To be called a few times a second. It reloads if the files have changed. */
void reloader_check(struct reloader *reloader);
