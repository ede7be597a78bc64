/* The operation that shows where a heap's extents and blocks lie, a page at a time. */
#pragma once

#include "server/node/pages.h"

struct block_info {
    uint64_t offset, size_bytes, allocation_id;
    uint64_t lease_id; /* One that holds it, or 0. */
    const char *label;
};

struct layout_request {
    struct page_request page; /* Its token is an offset. */
    uint32_t heap_number;
    void (*add_extent)(struct reply *reply, uint64_t offset, uint64_t size_bytes);
    void (*add_block)(struct reply *reply, const struct block_info *block);
};

/* It shows all extents, but only the blocks in the caller's scope. */
void node_get_pool_layout(const struct caller *caller, const struct layout_request *request);
