/* One end of a direct connection's socket, which waits only if told to, and never raises SIGPIPE.
 */
#pragma once

#include <sys/uio.h>

#include "common/base.h"
#include "common/interrupter.h"

struct socket_end {
    int fd;
    /* The daemon's, for a unix socket, over which descriptors can come. Otherwise NULL. */
    const struct interrupter *interrupter;
    /* The last receive left nothing, so none is tried until the owner clears this. */
    bool is_drained;
    /* The next receive may wait, if the socket blocks. Only the library sets this. */
    bool may_sleep_once;
    bool has_ended;
    int failure; /* The errno that ended it, or 0 if the peer did. */
};

/* Both return how many bytes they moved, which may be none. With `has_more`, TCP may hold back the
 * last of them until the next send. */
size_t socket_end_receive(struct socket_end *end, const struct iovec *parts, size_t count);
size_t socket_end_send(struct socket_end *end, struct iovec *parts, size_t count, bool has_more);

/* Has TCP find out if the peer's host has gone while the connection is idle. */
void socket_end_keep_alive(const struct socket_end *end);
