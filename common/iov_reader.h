/* Reads bytes that lie in several buffers, as a received message does, without joining them. */
#pragma once

#include <string.h>
#include <sys/uio.h>

#include "common/base.h"

struct iov_reader {
    const struct iovec *iov; /* The buffer that holds the next byte. */
    size_t offset;           /* Within it. */
    size_t left_bytes;
};

/* The next bytes that are adjacent, `size` at most. The reader must not be at its end. */
static inline struct iovec iov_reader_next(struct iov_reader *reader, size_t size)
{
    INVARIANT(reader->left_bytes > 0);
    while (reader->offset == reader->iov->iov_len) {
        reader->iov++;
        reader->offset = 0;
    }
    struct iovec next = {
        .iov_base = (char *)reader->iov->iov_base + reader->offset,
        .iov_len =
            min_u64(min_u64(size, reader->left_bytes), reader->iov->iov_len - reader->offset),
    };
    reader->offset += next.iov_len;
    reader->left_bytes -= next.iov_len;
    return next;
}

/* Copies `size` bytes, which must be there. A NULL target skips them. */
static inline void iov_reader_read(struct iov_reader *reader, void *target, size_t size)
{
    for (size_t done = 0; done < size;) {
        struct iovec next = iov_reader_next(reader, size - done);
        if (target)
            memcpy((char *)target + done, next.iov_base, next.iov_len);
        done += next.iov_len;
    }
}

static inline size_t iov_total_bytes(const struct iovec *parts, size_t count)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += parts[i].iov_len;
    return total;
}
