/* The extents and blocks of one heap, gathered so that they can be drawn. */
#pragma once

#include <gpupool/gpupool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"
#include "common/tree.h"

/* A lease that has blocks in the heap. */
struct owner {
    uint64_t lease_id; /* 0 stands for all the blocks that no lease holds. */
    uint64_t bytes, block_count;
    size_t rank;  /* 0 for the owner of the most bytes. */
    char *labels; /* NULL if the lease has ended meanwhile. */
    RB_ENTRY(owner) in_layout;
};

/* An extent or a block. */
struct layout_item {
    uint64_t offset;
    uint64_t position; /* Where it is drawn: its offset, less the unbacked addresses before it. */
    uint64_t size_bytes;

    /* Only a block has these. */
    uint64_t allocation_id;
    struct owner *owner;
    char *label; /* May be NULL. */
};

struct layout_items {
    struct layout_item *items;
    size_t count, capacity;
};

struct layout {
    char title[700];
    struct layout_items extents, blocks;
    RB_HEAD(owner_tree, owner) by_lease_id;
    struct owner **owners; /* By rank. */
    size_t owner_count, owner_capacity;
    uint64_t reserved_bytes, active_bytes;
    uint64_t hidden_bytes; /* In the blocks of other tenants, which a user is not shown. */
    uint64_t cache_bytes;  /* In the extents of the cache, which have no blocks. */
};

/* `out` must be destroyed after a failure too. */
gpupool_error *layout_gather(gpupool_client *client, const gpupool_device_info *device,
                             gpupool_heap heap, struct layout *out);
void layout_destroy(struct layout *layout);
