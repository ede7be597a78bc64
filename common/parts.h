/* Reads bytes that lie in several pieces, as a received message does, without joining them. */
#pragma once

#include <string.h>
#include <sys/uio.h>

#include "common/base.h"

struct parts {
    const struct iovec *part; /* The piece that holds the next byte. */
    size_t offset;            /* Within it. */
    size_t left_bytes;
};

/* The next run of at most `size` adjacent bytes. The reader must not be at its end. */
static inline struct iovec parts_next(struct parts *reader, size_t size)
{
    while (reader->offset == reader->part->iov_len) {
        reader->part++;
        reader->offset = 0;
    }
    struct iovec run = {
        .iov_base = (char *)reader->part->iov_base + reader->offset,
        .iov_len =
            min_u64(min_u64(size, reader->left_bytes), reader->part->iov_len - reader->offset),
    };
    reader->offset += run.iov_len;
    reader->left_bytes -= run.iov_len;
    return run;
}

/* Copies `size` bytes, which must be there. A NULL target skips them. */
static inline void parts_read(struct parts *reader, void *target, size_t size)
{
    for (size_t done = 0; done < size;) {
        struct iovec run = parts_next(reader, size - done);
        if (target)
            memcpy((char *)target + done, run.iov_base, run.iov_len);
        done += run.iov_len;
    }
}
