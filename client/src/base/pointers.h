/* Device pointers: unique addresses in this process that fault when touched, and the allocation
 * behind each. The client's lock guards it. */
#pragma once

#include <sys/queue.h>

#include "common/error.h"
#include "common/messages.h"
#include "common/span_set.h"

/* What this process knows of one allocation under one lease. */
struct block {
    struct span *addresses;
    uint64_t size_bytes;
    uint64_t allocation_id;
    struct gpupool_lease *lease;
    RB_ENTRY(block) by_address;
    LIST_ENTRY(block) in_lease;
    size_t count;            /* The references. It is freed when they reach 0. */
    struct mapping *mapping; /* Or NULL. */
    PbHeap heap;
    bool is_mappable, is_wrapped, is_sealed;
    bool may_be_shared; /* Its id has been given out, or came from outside. */
    uint64_t element_size;
    const char *element_type;
    char label[]; /* The type follows it. */
};

enum { QUARANTINE_SPANS = 4096 };

/* All zero is empty. */
struct pointers {
    RB_HEAD(blocks_by_address, block) blocks;
    struct span_set reserved; /* All the addresses that have been taken from the system. */
    struct span_set vacant;   /* Those that a new block may have. */
    /* Freed addresses rest here, so that a stale pointer fails and does not reach a new block. */
    struct span *quarantine[QUARANTINE_SPANS];
    size_t quarantine_first, quarantine_count;
    uint64_t quarantine_bytes;
};

/* Every block must have been removed. */
void pointers_destroy(struct pointers *pointers);

/* The caller fills in the lease and the mapping. Without `mapped_at`, the addresses are new. */
gpupool_error *pointers_add(struct pointers *pointers, const PbAllocation *allocation,
                            void *mapped_at, struct block **out);
void pointers_remove(struct pointers *pointers, struct block *block);

/* The block that the address is in, or just past the end of. Otherwise INVALID_POINTER. */
gpupool_error *pointers_require(const struct pointers *pointers, const void *address,
                                struct block **out);

/* The block that the address is strictly in. */
struct block *pointers_find(const struct pointers *pointers, const void *address);
gpupool_error *pointers_require_inside(const struct pointers *pointers, const void *address,
                                       struct block **out);

/* The first block that starts at or after the address. */
struct block *pointers_from(struct pointers *pointers, uint64_t address);

/* Whether the address is in device address space, allocated or not. */
bool pointers_cover(const struct pointers *pointers, const void *address);

static inline void *block_pointer(const struct block *block)
{
    return (void *)(uintptr_t)block->addresses->start;
}
