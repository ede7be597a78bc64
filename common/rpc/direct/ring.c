#include "common/rpc/direct/ring.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* In a long copy, each side tells the other of its progress this often. */
#define STEP_BYTES (RING_BYTES / 8)

static enum ring_side peer_of(const struct ring *ring)
{
    return ring->side == RING_CLIENT ? RING_DAEMON : RING_CLIENT;
}

static struct ring_signs *own_signs(const struct ring *ring)
{
    return &ring->memory->signs[ring->side];
}

static struct ring_signs *peer_signs(const struct ring *ring)
{
    return &ring->memory->signs[peer_of(ring)];
}

/* ---- The memory ---- */

static bool map(struct ring *ring, enum ring_side side, int socket, int descriptor)
{
    void *memory =
        mmap(NULL, sizeof *ring->memory, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED)
        return false;
    /* Clients' data passes through it, so neither a core dump nor a child gets it. */
    (void)madvise(memory, sizeof *ring->memory, MADV_DONTDUMP);
    (void)madvise(memory, sizeof *ring->memory, MADV_DONTFORK);
    *ring = (struct ring){.memory = memory, .side = side, .socket = socket};
    return true;
}

int ring_create(struct ring *ring, int socket)
{
    int descriptor = memfd_create("gpupool-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0)
        return -1;
    /* Whoever could shrink it could make the daemon fault. */
    if (ftruncate(descriptor, sizeof *ring->memory) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 &&
        map(ring, RING_DAEMON, socket, descriptor))
        return descriptor;
    close(descriptor);
    return -1;
}

bool ring_attach(struct ring *ring, int socket, int descriptor)
{
    struct stat status;
    return fstat(descriptor, &status) == 0 && status.st_size == sizeof *ring->memory &&
           map(ring, RING_CLIENT, socket, descriptor);
}

void ring_revoke(struct ring *ring)
{
    uint64_t kept_bytes = max_u64(offsetof(struct ring_memory, queues), (uint64_t)getpagesize());
    ring->memory->is_revoked = true;
    (void)madvise((char *)ring->memory + kept_bytes, sizeof *ring->memory - kept_bytes,
                  MADV_REMOVE);
}

void ring_close(struct ring *ring)
{
    if (ring->memory)
        munmap(ring->memory, sizeof *ring->memory);
    *ring = (struct ring){0};
}

/* ---- Signs ---- */

/* This writes its own sign and then reads is_asleep, and a peer that falls asleep does the reverse.
 * So at least one of them sees the other's write, and no wake-up is lost. */
static void tell(const struct ring *ring, _Atomic uint64_t *sign, uint64_t position)
{
    _Atomic uint32_t *is_asleep = &peer_signs(ring)->is_asleep;
    *sign = position;
    /* If the socket is full, the peer has bytes enough to wake it. */
    if (*is_asleep && atomic_exchange(is_asleep, false))
        (void)send(ring->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void ring_set_asleep(struct ring *ring, bool is_asleep)
{
    own_signs(ring)->is_asleep = is_asleep;
}

static uint64_t count_waiting_bytes(struct ring *ring)
{
    if (ring->peer_written == ring->read)
        ring->peer_written = peer_signs(ring)->written;
    if (ring->peer_written - ring->read > RING_BYTES)
        ring->is_broken = true;
    return ring->is_broken ? 0 : ring->peer_written - ring->read;
}

static uint64_t count_room(struct ring *ring)
{
    if (ring->written - ring->peer_read == RING_BYTES)
        ring->peer_read = peer_signs(ring)->read;
    if (ring->written - ring->peer_read > RING_BYTES)
        ring->is_broken = true;
    return ring->is_broken ? 0 : RING_BYTES - (ring->written - ring->peer_read);
}

bool ring_can_receive(struct ring *ring)
{
    return count_waiting_bytes(ring) > 0 || ring->is_broken;
}

bool ring_can_send(struct ring *ring)
{
    return count_room(ring) > 0 || ring->is_broken;
}

/* ---- Bytes ---- */

/* How many of the wanted bytes to copy at once. They never pass the queue's end. */
static size_t size_of_step(uint64_t position, uint64_t wanted)
{
    return min_u64(min_u64(wanted, STEP_BYTES), RING_BYTES - position % RING_BYTES);
}

size_t ring_receive(struct ring *ring, void *target, size_t size)
{
    const uint8_t *queue = ring->memory->queues[peer_of(ring)];
    size_t done = 0;
    while (done < size) {
        size_t step = size_of_step(ring->read, min_u64(size - done, count_waiting_bytes(ring)));
        if (step == 0)
            break;
        memcpy((uint8_t *)target + done, queue + ring->read % RING_BYTES, step);
        done += step;
        ring->read += step;
        if (ring->read - ring->told_read >= STEP_BYTES) {
            ring->told_read = ring->read;
            tell(ring, &own_signs(ring)->read, ring->read);
        }
    }
    /* Revoked memory reads as zeros, which must not pass for the peer's bytes. To read them takes a
     * page fault, so only the compiler could move this check before the copy. */
    atomic_signal_fence(memory_order_seq_cst);
    if (ring->memory->is_revoked)
        ring->is_broken = true;
    return ring->is_broken ? 0 : done;
}

void ring_flush(struct ring *ring)
{
    if (ring->told_written == ring->written)
        return;
    ring->told_written = ring->written;
    tell(ring, &own_signs(ring)->written, ring->written);
}

size_t ring_send(struct ring *ring, const void *source, size_t size)
{
    uint8_t *queue = ring->memory->queues[ring->side];
    size_t done = 0;
    while (done < size) {
        size_t step = size_of_step(ring->written, min_u64(size - done, count_room(ring)));
        if (step == 0)
            break;
        memcpy(queue + ring->written % RING_BYTES, (const uint8_t *)source + done, step);
        done += step;
        ring->written += step;
        if (ring->written - ring->told_written >= STEP_BYTES)
            ring_flush(ring);
    }
    return done;
}
