/* Device pointers: unique addresses in this process that fault when touched, and the allocation
 * behind each. The client's lock guards it. */
#pragma once

#include <sys/queue.h>

#include "common/error.h"
#include "common/ranges.h"

struct block {
    struct span *addresses;
    uint64_t size_bytes;
    uint64_t allocation_id;
    struct gpupool_lease *lease;
    RB_ENTRY(block) by_address;
    LIST_ENTRY(block) in_lease;
};

enum { QUARANTINE_SPANS = 4096 };

/* All zero is empty. */
struct pointers {
    RB_HEAD(blocks_by_address, block) blocks;
    struct ranges regions, vacant;
    /* Freed addresses rest here, so that a stale pointer fails and does not reach a new block. */
    struct span *quarantine[QUARANTINE_SPANS];
    size_t quarantine_first, quarantine_count;
    uint64_t quarantine_bytes;
};

/* Every block must have been removed. */
void pointers_destroy(struct pointers *pointers);

/* The caller fills in the allocation and the lease. */
gpupool_error *pointers_add(struct pointers *pointers, uint64_t size, uint64_t alignment,
                            struct block **out);
void pointers_remove(struct pointers *pointers, struct block *block);

/* The block that the address is in, or just past the end of. Otherwise INVALID_POINTER. */
gpupool_error *pointers_require(const struct pointers *pointers, const void *address,
                                struct block **out);

/* Whether the address is in device address space, allocated or not. */
bool pointers_cover(const struct pointers *pointers, const void *address);

static inline void *block_pointer(const struct block *block)
{
    return (void *)(uintptr_t)block->addresses->start;
}
