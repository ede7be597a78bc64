/* Claims the addresses that the daemon listens on, so that no second daemon can take them. */
#pragma once

#include "common/rpc/server.h"
#include "server/config.h"

struct listeners {
    struct listener {
        struct address address; /* As bound: a literal host and the real port. */
        int lock_fd;            /* A unix socket's lock file, or -1. */
    } items[4 * MAX_LISTEN_ADDRESSES];
    size_t count;
};

/* Whether the config may listen where it says. It binds nothing. */
gpupool_error *listeners_check(const struct config *config);

/* Needs listeners_close after a failure too. */
gpupool_error *listeners_open(struct listeners *listeners, const struct config *config,
                              struct rpc_server *server);

/* Only once the server has let go of the sockets. */
void listeners_close(struct listeners *listeners);
