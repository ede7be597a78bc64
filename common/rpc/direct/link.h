/* The bytes of one direct connection, in both directions. They go by a socket, by TLS over it, or
 * by a ring. Nothing here waits, and one thread at a time uses a link.
 *
 * Small pieces are gathered in buffers, so that a small call takes one system call at each end for
 * each direction. Large ones go straight between the socket and the caller's memory. */
#pragma once

#include "common/rpc/direct/ring.h"
#include "common/rpc/direct/tls_end.h"

struct link_buffer {
    size_t start, end;
    uint8_t bytes[16 * KIB];
};

struct link {
    struct socket_end socket;
    struct tls_end tls;
    struct ring ring;
    struct link_buffer in, out;
};

/* The descriptor stays the caller's. The link must not move afterwards. */
void link_open(struct link *link, int fd);
void link_close(struct link *link);

/* Takes the ring, which carries all bytes from now on. */
void link_use_ring(struct link *link, struct ring ring);

static inline bool link_has_ring(const struct link *link)
{
    return link->ring.memory != NULL;
}

/* The peer has gone or is at fault. What it had sent before may still be there to receive. */
static inline bool link_has_ended(const struct link *link)
{
    return link->socket.has_ended || link->ring.is_broken;
}

/* Both return how many bytes they moved, which may be none. Neither keeps the caller's memory. */
size_t link_receive(struct link *link, void *target, size_t size);
/* If `is_last`, the caller flushes next. Otherwise it has more to send before that. */
size_t link_send(struct link *link, const void *source, size_t size, bool is_last);

/* The same for up to LINK_MAX_PARTS buffers, none of them empty, in as few system calls as can be.
 */
enum { LINK_MAX_PARTS = 256 };
size_t link_receive_parts(struct link *link, const struct iovec *parts, size_t count);
size_t link_send_parts(struct link *link, const struct iovec *parts, size_t count, bool is_last);

/* False while bytes still wait for room in the socket. */
bool link_flush(struct link *link);

/* For when the socket may have something new, without which a receive does not look at it. With a
 * ring, this takes the bytes that only wake this side. */
void link_note_input(struct link *link);
