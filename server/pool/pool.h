/* A pool hands out blocks of one heap's addresses and never moves one. Physical extents are
 * mapped beneath the addresses on demand, by plans that someone else carries out.
 *
 * Every address is in exactly one state: unbacked; ready (backed, free and zero); or out, in a span
 * that a block or a plan holds. Only ready memory is handed out, moved or trimmed, so whoever holds
 * a span may touch its memory without a lock. */
#pragma once

#include "common/counters.h"
#include "common/error.h"
#include "common/span_set.h"

/* Blocks up to half a granule keep to themselves, so that they cannot pin large extents. */
enum { ARENA_SMALL, ARENA_LARGE, ARENA_COUNT };
enum { LARGE_EXTENT_GRANULES = 4 };

/* One half of a pool's addresses. A member of `ready` is a hole, and one of `unbacked` a gap. */
struct arena {
    struct span_set ready, unbacked;
};

/* The extent beneath one granule of addresses. */
struct granule {
    uint64_t handle; /* The backend's. */
    uint8_t count;   /* Granules in the extent; 0 where there is none. */
    uint8_t index;   /* This one's place in it. */
};

struct pool {
    /* For whoever carries out its plans: its heap, the backend's address for its address 0, and
     * the vault's key if one descriptor has all of its memory. */
    enum heap_kind heap;
    uint64_t base, key;

    uint64_t granule_bytes;
    uint64_t arena_bytes;
    struct arena arenas[ARENA_COUNT];
    struct granule *granules;
    uint64_t *freed_at; /* For each granule, when a block last left it. */

    uint64_t reserved_bytes; /* In extents. */
    uint64_t out_bytes;      /* Of those, what is not ready. */
    uint64_t unusable_bytes; /* Of those, what a failed clear or release keeps out. */
    uint64_t peak_out_bytes; /* Since the last trim. It bounds the cache. */
    uint64_t extents_created;
};

struct interval {
    uint64_t start, end;
};

/* How many addresses, from 0, a pool with this budget uses. */
uint64_t pool_address_bytes(uint64_t budget_bytes, uint64_t granule_bytes);

gpupool_error *pool_init(struct pool *pool, uint64_t budget_bytes, uint64_t granule_bytes);
void pool_destroy(struct pool *pool);
/* Makes a new pool of the same budget like another, while no plan is open on that. It leaves out
 * the holes below a granule that no plan could use, since there may be a million. */
gpupool_error *pool_copy(struct pool *copy, struct pool *pool);
/* Adds the holes on both sides of an interval, before the copy is given that. */
gpupool_error *pool_copy_neighbours(struct pool *copy, struct pool *pool, struct interval interval);
/* Adds the holes that some blocks could take, once the copy has been given all its blocks. `sizes`
 * is as for span_set_copy_candidates. */
gpupool_error *pool_copy_candidates(struct pool *copy, struct pool *pool, const uint64_t *sizes,
                                    size_t count);

/* Takes a block from ready memory. *out is NULL if it finds none, and a plan is needed. Only when
 * no plan is possible should the caller ask for `any_arena`. */
gpupool_error *pool_take(struct pool *pool, uint64_t size, uint64_t alignment, bool any_arena,
                         struct span **out);

/* Takes a block at an address. *out is NULL unless all of it is ready. */
gpupool_error *pool_take_at(struct pool *pool, uint64_t start, uint64_t size, struct span **out);

/* Takes back a block whose memory is all zero. */
void pool_give(struct pool *pool, struct span *block, uint64_t now);

/* What the free memory offers: its largest backed hole, and its extents that could move or go. */
struct offer {
    uint64_t hole_bytes, spare_bytes;
};

/* As it will be once the blocks in `returning` are back. It sorts them. */
struct offer pool_offer(struct pool *pool, struct interval *returning, size_t returning_count);

/* A wholly free extent whose size is within those. It is empty if there is none. */
struct interval pool_find_spare(struct pool *pool, uint64_t least_bytes, uint64_t most_bytes);

/* The largest block that pool_take or a plan can provide, if the driver can give `room_bytes`. */
uint64_t pool_largest_block(struct pool *pool, struct offer offer, uint64_t room_bytes);

/* Recounts everything. NULL, or the first invariant that does not hold. */
const char *pool_check(struct pool *pool);

static inline struct arena *pool_arena_at(struct pool *pool, uint64_t address)
{
    return &pool->arenas[address < pool->arena_bytes ? ARENA_SMALL : ARENA_LARGE];
}

static inline struct arena *pool_arena_for(struct pool *pool, uint64_t size)
{
    if (size <= pool->granule_bytes / 2)
        return &pool->arenas[ARENA_SMALL];
    return &pool->arenas[ARENA_LARGE];
}

static inline size_t pool_granule_number(const struct pool *pool, uint64_t address)
{
    return address >> __builtin_ctzll(pool->granule_bytes);
}

static inline struct granule *pool_granule_at(const struct pool *pool, uint64_t address)
{
    return &pool->granules[pool_granule_number(pool, address)];
}

/* The extent that backs an address. */
struct interval pool_extent_at(const struct pool *pool, uint64_t address);

/* The first extent that starts at or after an address. It is empty if there is none. */
struct interval pool_extent_from(struct pool *pool, uint64_t address);

/* The whole extents within a backed interval. The result is empty if its end <= its start. */
struct interval pool_whole_extents(const struct pool *pool, uint64_t start, uint64_t end);
