/* A backend on the memory of memory.h. It ends the run at any call that a real driver could not
 * make sense of. */
#pragma once

#include "tests/sim/memory.h"

struct driver {
    struct backend backend;
    uint64_t held_bytes[HEAP_COUNT], peak_bytes[HEAP_COUNT], created[HEAP_COUNT];
    uint64_t unfilled_granules; /* Of the fills that failed. */
    uint64_t pool_bases[HEAP_COUNT];
    uint64_t dedicated_count, region_count;
    uint64_t others_bytes, sampled_others_bytes; /* What other processes use. */
    uint64_t sampled_bar1_bytes;
    uint64_t others_grown_bytes; /* All that they ever took, whatever they gave back. */
    uint64_t least_others_bytes; /* Sampled since the model last set it. */
    uint64_t changes;            /* To what any address shows. */
    uint64_t memory_calls;       /* That create, map or unmap. */
    bool has_unusable_memory;    /* A clear, an unmap or a release has failed. */
    bool is_lost;
    bool is_in_plan, is_in_clear; /* Where the device's thread has stopped. */
    uint64_t loss_odds;           /* One fault in this many is the end of the device. */
};

extern struct driver driver;

/* For a new machine, and for each new process on that. */
void driver_reset(uint64_t others_bytes, uint64_t loss_odds);
void driver_open(void);

uint64_t driver_free_bytes(void);
void driver_set_others(uint64_t bytes);
/* What is mapped in the range of addresses that starts at `base`. */
uint64_t driver_mapped_bytes(uint64_t base);

/* A descriptor of a client's own memory, whose first `size` bytes have that value. */
int driver_share_client_memory(enum heap_kind heap, uint64_t size, int value);

/* A worker's calls are reported to transfers.c as the bytes move. */
void transfer_on_enter(void);
void transfer_on_move(size_t range, uint64_t offset, uint64_t size, uint64_t address);
void transfer_on_leave(void);
/* Unless it moves the values of the cache, and then they go to cache_streams.c. */
bool stream_is_moving(void);
void stream_on_enter(void);
void stream_on_move(uint64_t offset_in_piece, uint64_t size, uint64_t address);
