/* Accepts a connection, and tells whose it is. */
#pragma once

#include <sys/socket.h>

#include "common/address.h"

struct accepted {
    struct sockaddr_storage name;
    socklen_t name_size;
    struct address address; /* Its text is HOST:PORT, or "unix". */
    unsigned origin;        /* Stands for the peer's host or, on a unix socket, its process. */
};

/* A non-blocking socket, or -1 and errno. That is EAGAIN unless the fault is this process's. */
int accept_from(int listener, struct accepted *out);
