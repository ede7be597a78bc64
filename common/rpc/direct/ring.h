/* Two queues of bytes, one each way, in memory that a client and the daemon share. They take the
 * place of their unix socket, which then only wakes a side that sleeps, and tells of a death.
 *
 * The peer can change any of that memory at any time. So each side keeps its own positions, checks
 * the peer's, and copies bytes out before it looks at them. */
#pragma once

#include <stdatomic.h>

#include "common/base.h"

/* Of each queue. The reader copies bytes out while the writer copies later ones in. */
#define RING_BYTES (512 * KIB)

enum ring_side { RING_CLIENT, RING_DAEMON };

/* What one side tells the other. Each number has cache lines of its own. */
struct ring_signs {
    _Alignas(128) _Atomic uint64_t written; /* All that it has ever put into its queue. */
    _Alignas(128) _Atomic uint64_t read;    /* All that it has taken from the peer's. */
    _Alignas(128) _Atomic uint32_t is_asleep;
};

struct ring_memory {
    struct ring_signs signs[2]; /* By side. */
    _Alignas(128) _Atomic uint32_t is_revoked;
    _Alignas(4096) uint8_t queues[2][RING_BYTES]; /* By the side that writes. */
};

/* One side's view. All zero is no ring. */
struct ring {
    struct ring_memory *memory;
    enum ring_side side;
    int socket;
    uint64_t written, read;
    uint64_t told_written, told_read; /* What its signs say. */
    uint64_t peer_written, peer_read; /* What the peer's said when it last looked. */
    bool is_broken;                   /* The peer's signs were impossible, or it was revoked. */
};

/* For the daemon. Gives the descriptor for the client, or -1. */
int ring_create(struct ring *ring, int socket);
/* For the client. The descriptor stays the caller's. */
bool ring_attach(struct ring *ring, int socket, int descriptor);

/* For the daemon: frees the queues' memory even if the client keeps it mapped. */
void ring_revoke(struct ring *ring);
/* Takes one that is all zero too. */
void ring_close(struct ring *ring);

/* Both move what they can without waiting. The peer may not see bytes before a flush. */
size_t ring_receive(struct ring *ring, void *target, size_t size);
size_t ring_send(struct ring *ring, const void *source, size_t size);
void ring_flush(struct ring *ring);

/* Whether a receive, or a send, would move any bytes or find the ring broken. */
bool ring_can_receive(struct ring *ring);
bool ring_can_send(struct ring *ring);

/* While a side is asleep, the peer sends a byte on the socket when it has news. After falling
 * asleep, look once more: what came just before brings no byte. */
void ring_set_asleep(struct ring *ring, bool is_asleep);
