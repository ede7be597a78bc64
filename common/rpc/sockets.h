/* What the sockets of every protocol need. */
#pragma once

#include <sys/socket.h>

/* For options that only tune a socket, so that a failure does not matter. */
static inline void socket_set_option(int fd, int level, int name, int value)
{
    (void)setsockopt(fd, level, name, &value, sizeof value);
}
