/* One heap's layout, gathered for drawing. */
#pragma once

#include <uthash.h>

#include "client/cli/cli.h"

struct owner {
    uint64_t lease_id; /* 0 for all the blocks that no lease holds. */
    uint64_t bytes, block_count;
    size_t rank; /* From 0, the largest first. */
    char *labels;
    UT_hash_handle hh;
};

/* `position` is where it is drawn: its offset, less the unbacked addresses before it. */
struct piece {
    uint64_t offset, position, size_bytes;
    uint64_t allocation_id; /* These three are a block's. */
    struct owner *owner;
    char *label;
};

struct pieces {
    struct piece *items;
    size_t count, capacity;
};

struct layout {
    char title[700];
    struct pieces extents, blocks;
    struct owner *owners; /* By lease id; in the order of their ranks. */
    uint64_t reserved_bytes, active_bytes;
    uint64_t hidden_bytes; /* In the blocks of other tenants, which a user is not shown. */
};

void draw_layout(const struct layout *layout);

/* A page is its start, any number of layouts, and its end. */
void html_begin(FILE *file);
void html_add(FILE *file, const struct layout *layout);
void html_end(FILE *file);
