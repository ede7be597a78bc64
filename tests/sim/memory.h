/* The machine's physical memory, and the daemon's addresses. Memory lasts for as long as the daemon
 * has its handle or anyone has a descriptor of it. */
#pragma once

#include "tests/sim/runs.h"
#include "tests/sim/sim.h"

enum extent_kind {
    EXTENT_OWN,
    EXTENT_WRAPPED, /* A client's, so it does not count as the daemon's. */
    /* The memfd of a host pool. It has the bytes of the addresses at which no extent is mapped. */
    EXTENT_POOL_FILE,
};

struct extent {
    uint64_t size, address; /* Each is 0 while there is none. */
    enum heap_kind heap;
    enum extent_kind kind;
    bool has_handle, was_mapped, was_imported;
    uint64_t descriptor_count;
    struct interval served_at; /* The addresses that it had in the last daemon that served. */
    struct runs contents;
};

/* A range of addresses. Its base is a multiple of TIB. */
struct region {
    uint64_t size, mapped_bytes;
    enum heap_kind heap;
    bool is_dedicated;
    struct extent **extents; /* For each granule. */
    struct extent *pool_file;
};

/* Nothing keeps it yet. */
struct extent *extent_add(enum extent_kind kind, enum heap_kind heap, uint64_t size, int value);
/* Frees it if nothing keeps it. */
void extent_review(struct extent *extent);
void extent_map(struct extent *extent, struct backend_interval where);
void extent_unmap(struct backend_interval where);
/* Something must be mapped there. */
struct extent *extent_at(uint64_t address);

uint64_t region_add(enum heap_kind heap, uint64_t size, bool is_dedicated);
void region_remove(struct region *region);
struct region *region_at(uint64_t address);

/* The run at an address, which must be backed. Its end is an address too. */
struct run memory_load(uint64_t address);
void memory_store(uint64_t address, uint64_t size, int value);

/* Sets each extent's served_at. */
void memory_note_addresses(void);
/* The daemon's process ends, and its addresses and handles with it. */
void memory_leave_process(void);
/* How many extents of the pools have a descriptor. */
uint64_t memory_count_kept_extents(void);
/* Or a new extent there would not be zero. */
void expect_pool_files_zero(void);
void expect_no_memory(void);
