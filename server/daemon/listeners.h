/* The daemon's listening sockets. No second daemon can take their addresses. */
#pragma once

#include "server/config/config.h"

struct listener {
    struct address address; /* As bound: a literal host and the real port. */
    int fd;
    bool is_loopback;

    /* For a unix socket. There is no map socket if the path leaves no room for its name. */
    struct socket_place place;
    struct socket_file file, map_file;
    bool is_lost; /* It could not be made again. */
};

enum { MAX_ADDRESSES_OF_NAME = 4 };

/* It starts zeroed, and needs listeners_close after a failure too. */
struct listeners {
    struct listener items[MAX_ADDRESSES_OF_NAME * MAX_LISTEN_ADDRESSES];
    size_t count;
};

/* Whether the config may listen where it says. It binds nothing. */
gpupool_error *listeners_check(const struct config *config);

gpupool_error *listeners_open(struct listeners *listeners, const struct config *config);
gpupool_error *listeners_open_metrics(struct listeners *listeners, const struct address *address);

/* Makes again each socket file that is gone, and logs that. False while one cannot be made. */
bool listeners_repair(struct listeners *listeners);

/* Closes the sockets, once nobody accepts from them. The map sockets stay open, and a second daemon
 * is still kept out. */
void listeners_stop(struct listeners *listeners);

void listeners_close(struct listeners *listeners);
