/* A chunk is the bytes of one message of a Write or a Read, on their way to or from devices. */
#pragma once

#include "server/node/transfer.h"

/* What a stream has in hand. The CPU stages one chunk's bytes while the other's cross the bus. */
enum { CHUNKS_AT_ONCE = 2 };

struct chunk {
    struct transfer transfer;
    struct range_cursor cursor;
    char *target;                 /* For a read. */
    struct iov_reader source;     /* For a write. */
    _Atomic uint64_t *counted_on; /* The stream's: a bit for each device that has counted it. */
};

/* A stream's first `counted_on`. */
static inline uint64_t counted_at_start(const struct caller *caller)
{
    return caller->is_part ? UINT64_MAX : 0;
}

/* For a stream's next piece. A call counts once on each device that it touches. */
enum counting counting_for(_Atomic uint64_t *counted_on, const struct device *device);

/* Its cursor must have bytes left. */
void chunk_start(struct chunk *chunk, const struct caller *caller,
                 void (*on_end)(struct transfer *transfer, gpupool_error *error));
