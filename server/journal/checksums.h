/* The two checksums of format.h. */
#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "server/journal/format.h"

static inline uint32_t slot_checksum(const struct slot *slot)
{
    const char *start = (const char *)slot + offsetof(struct slot, kind_and_size);
    return (uint32_t)XXH3_64bits(start, sizeof slot->kind_and_size + slot_size(slot));
}

static inline uint64_t commit_checksum(const struct commit *commit)
{
    size_t start = offsetof(struct commit, records_checksum);
    size_t end = offsetof(struct commit, summary) + commit->summary_bytes;
    return XXH3_64bits((const char *)commit + start, end - start);
}
