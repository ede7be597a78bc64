/* The books of one device: its heaps, its leases, their allocations and the counters.
 *
 * Nothing here blocks, calls a backend or reads a clock. The caller holds the device's lock, gives
 * the time through books_advance, and carries out plans, clears and releases.
 *
 * A `viewer` is the tenant whose things alone are to be found, or ANYONE. */
#pragma once

#include "server/core/model.h"

#define ANYONE ((const struct tenant *)NULL)

static inline bool viewer_sees(const struct tenant *viewer, const struct tenant *owner)
{
    return viewer == ANYONE || viewer == owner;
}

/* ---- books.c ---- */

gpupool_error *books_init(struct books *books, const struct books_config *config);
/* Ends every lease and deletes every name. */
void books_clear(struct books *books);
/* No mapping may be open. */
void books_destroy(struct books *books);
/* Moves to a reading of the lease clock, and ends the leases and names that have run out. */
void books_advance(struct books *books, uint64_t now, uint64_t wall_now);
/* Makes the device unavailable for good, and ends its leases and names. */
void books_fail(struct books *books, const char *reason);
gpupool_error *books_require_working(const struct books *books);
gpupool_error *books_require_heap(const struct books *books, enum heap_kind heap);
void books_commit_plan(struct books *books, struct plan *plan);
/* The first extent of any pool that starts at or after an offset of the heap's layout. */
struct interval books_extent_from(struct books *books, enum heap_kind heap, uint64_t offset);

static inline uint64_t heap_reserved_bytes(const struct heap *heap)
{
    return heap->pool.reserved_bytes + heap->outer_reserved_bytes;
}

/* ---- capacity.c ---- */

/* Only between plans, so that the sample and the pools agree. */
void books_set_driver_free(struct books *books, uint64_t free_bytes);
/* What a heap's shared pool, or a slab outside any reservation, may ask of the driver. */
uint64_t books_room(const struct books *books, enum heap_kind heap);
/* The same under a reservation. */
uint64_t books_room_under(const struct books *books, const struct reservation *reservation);
/* What a heap could give in all, in however many pieces. */
uint64_t books_available(const struct books *books, enum heap_kind heap);
/* What it could give in whole granules. */
uint64_t books_whole_bytes(struct books *books, enum heap_kind heap);
/* Plans to release cache until the room is `bytes` and every reservation can be kept. */
gpupool_error *books_plan_room(struct books *books, enum heap_kind heap, uint64_t bytes,
                               struct plan *out);
void books_read_counters(struct books *books, struct counters *out);
void books_reset_peaks(struct books *books);

/* ---- share.c ---- */

/* NULL if the tenant has never had anything here. */
struct share *share_find(const struct books *books, const struct tenant *tenant);
gpupool_error *share_require(struct books *books, struct tenant *tenant, struct share **out);
/* Each records a refusal if that many more bytes would pass the tenant's quota; the limit of the
 * lease or its parent. */
gpupool_error *share_check_quota(struct books *books, struct share *share, struct holder subject,
                                 uint64_t bytes);
gpupool_error *lease_check_limit(struct books *books, struct lease *lease, uint64_t bytes);
/* The same for a new hold, which adds nothing to a parent if the family holds that already. */
gpupool_error *lease_check_hold(struct books *books, struct lease *lease,
                                const struct allocation *allocation);

/* ---- events.c ---- */

/* Adds to the history, with the heap's biggest holders, and passes the error on. The subject is the
 * lease that it befell, if there is one. */
gpupool_error *event_record(struct books *books, enum event_kind kind, struct holder subject,
                            enum heap_kind heap, gpupool_error *error);
/* The next one that is still remembered, or NULL. */
const struct event *event_after(const struct books *books, const struct tenant *viewer,
                                uint64_t id);
void events_clear(struct books *books);
/* Up to `most` leases, the largest first, whose labels are only lent. Returns how many. */
size_t books_biggest_holders(struct books *books, const struct tenant *viewer, enum heap_kind heap,
                             struct holder *out, size_t most);
enum { DESCRIBED_HOLDERS_BYTES = 768 };
/* "; lease 7 (job=x) holds 3GiB, ...", or nothing. */
void books_describe_holders(struct books *books, const struct tenant *viewer, enum heap_kind heap,
                            char *out, size_t size);

static inline struct holder holder_of(const struct lease *lease, uint64_t bytes)
{
    return (struct holder){lease->id, bytes, lease->labels, lease->share->tenant};
}

/* ---- check.c ---- */

/* Recounts everything, while no batch or plan is open. NULL, or the first invariant that does not
 * hold. */
const char *books_check(struct books *books);

/* ---- lease.c ---- */

struct lease_terms {
    struct tenant *tenant; /* NULL for the parent's. */
    const struct tenant *viewer;
    struct labels *labels;
    uint64_t ttl, limit_bytes, parent_id;
    uint64_t reserve_bytes; /* In whole granules. */
    uint64_t pool_base;     /* The backend's addresses for the reservation's pool. */
    bool is_external;
};

/* With a reservation, reservation_check must have passed and the room must have been made. */
gpupool_error *lease_acquire(struct books *books, const struct lease_terms *terms,
                             struct lease **out);
/* Only live leases are found. */
struct lease *lease_find(struct books *books, const struct tenant *viewer, uint64_t id);
struct lease *lease_after(struct books *books, const struct tenant *viewer, uint64_t id);
gpupool_error *lease_require(struct books *books, const struct tenant *viewer, uint64_t id,
                             struct lease **out);
/* On all heaps. */
struct usage lease_usage(const struct lease *lease);
/* Adds an allocation to the lease's figures, or takes it out, while the lease has no hold on it. */
void lease_count_in(struct lease *lease, const struct allocation *allocation, bool is_added);
void lease_renew(struct books *books, struct lease *lease);
/* Ends its children too. Its allocations count as freed at once. Their memory returns through
 * lease_reclaim. */
void lease_end(struct books *books, struct lease *lease);
/* Ends it against its owner's will, and records why. It takes the error. */
void lease_lose(struct books *books, struct lease *lease, enum lease_fate fate, gpupool_error *why);
/* Retires up to `most` allocations of ended leases, so that no call holds the lock for long. */
void lease_reclaim(struct books *books, uint64_t most);

static inline uint64_t lease_reserve_bytes(const struct lease *lease)
{
    return lease->reservation && !lease->parent ? lease->reservation->size_bytes : 0;
}

/* ---- reservation.c ---- */

/* Whether the quota and the device could bear it. It records a refusal. */
gpupool_error *reservation_check(struct books *books, const struct lease_terms *terms);
gpupool_error *reservation_open(struct books *books, struct lease *lease,
                                const struct lease_terms *terms);
void reservation_end(struct books *books, struct reservation *reservation);
/* After any of its memory was drawn or came back. */
void reservation_review(struct books *books, struct reservation *reservation);
/* Takes one off the closing list. True if nothing is left of it but its addresses. */
bool reservation_close(struct reservation *reservation);
void reservation_free(struct books *books, struct reservation *reservation);
/* The first whose pool ends after an offset of the device heap's layout. */
struct reservation *reservation_from(struct books *books, uint64_t offset);

static inline uint64_t reservation_drawn_bytes(const struct reservation *reservation)
{
    return reservation->pool.reserved_bytes + reservation->slab_bytes;
}

/* ---- slab.c ---- */

/* One that the backend has yet to make. */
gpupool_error *slab_new(struct books *books, struct tenant *tenant,
                        const struct allocation_spec *spec, struct reservation *reservation,
                        struct slab **out);
/* The backend has made it. */
void slab_count(struct books *books, struct slab *slab);
/* Queues it for the backend to release. */
void slab_drop(struct books *books, struct slab *slab);
/* The backend has released the oldest that was dropped. */
void slab_settle(struct books *books);
/* For one that the backend does not have. */
void slab_free(struct books *books, struct slab *slab);

/* ---- batch.c ---- */

/* Allocations on their way. They are placed one by one, and count together at the commit. */
struct batch {
    uint64_t lease_id;
    const struct tenant *viewer;
    struct allocation **items;
    size_t count, placed;
    uint64_t drawing_bytes;    /* Of those placed, what draws on the reservation. */
    enum heap_kind short_heap; /* Where it last lacked memory. */
    uint64_t planned_start;    /* Where the last plan made room for the next item, or NOWHERE. */
    struct pool *planned_pool;
    bool spills;         /* The reservation cannot hold the next item. */
    bool is_vetted;      /* It might fit as a whole. */
    bool keeps_to_cache; /* The driver has refused, so plans must not make the pools grow. */
};

/* These two need no lock. A batch that is freed must be committed or hold no blocks. */
gpupool_error *batch_init(struct batch *batch, const struct tenant *viewer, uint64_t lease_id,
                          const struct allocation_spec *specs, size_t count);
void batch_destroy(struct batch *batch);

/* Places items from ready memory until one does not fit. */
gpupool_error *batch_place(struct books *books, struct batch *batch);
/* Takes a step towards placing the next item. It gives a plan, or a slab for the backend to make,
 * or neither; batch_place comes next. OUT_OF_MEMORY if there is no way. */
gpupool_error *batch_plan(struct books *books, struct batch *batch, struct plan *out,
                          struct slab **out_slab);
/* Places the next item on the slab that the backend has made. */
void batch_take_slab(struct books *books, struct batch *batch, struct slab *slab);
/* Gives a fully placed batch to its lease, if that still lives and may have it. */
gpupool_error *batch_commit(struct books *books, struct batch *batch, uint64_t *out_ids);
/* Gives back the blocks that it has placed. */
void batch_abort(struct books *books, struct batch *batch);
/* Counts an aborted batch as refused for lack of memory, and gives the error with the figures. */
gpupool_error *batch_refuse(struct books *books, const struct batch *batch);

/* ---- allocation.c ---- */

/* What it takes, or would, of its heap. */
uint64_t spec_active_bytes(const struct allocation_spec *spec, uint64_t granule_bytes);
/* Gives a placed allocation its id, and counts it everywhere but in a lease. */
void allocation_admit(struct books *books, struct share *share, struct allocation *allocation);
/* Counts it as freed, once no lease counts it. */
void allocation_discharge(struct books *books, struct share *share, struct allocation *allocation);
/* Takes it out of the trees and sends its memory on the way back. */
void allocation_retire(struct books *books, struct share *share, struct allocation *allocation);
/* Gives back what a batch has placed for it, and leaves the struct. */
void allocation_unplace(struct books *books, struct allocation *item);
/* Ends the oldest retired allocation, after the attempt to clear it. */
void allocation_settle(struct books *books, bool is_clean);
/* The lease lets go of it, if it holds it. */
void allocation_let_go(struct books *books, struct lease *lease, uint64_t id);

/* One that the lease holds. */
struct allocation *allocation_find(struct lease *lease, uint64_t id);
/* The next in id order: in one lease; on the whole device, where it may be no longer live. */
struct allocation *allocation_after_in(struct lease *lease, uint64_t id);
struct allocation *allocation_after(struct books *books, const struct tenant *viewer, uint64_t id);
/* The first that starts at or after an offset of the heap's layout. It may be no longer live. */
struct allocation *allocation_from(struct heap *heap, uint64_t offset);

static inline bool allocation_is_live(const struct allocation *allocation)
{
    return allocation->sharing || !allocation->lease->ended;
}

static inline struct share *allocation_share(const struct allocation *allocation)
{
    return allocation->sharing ? allocation->sharing->share : allocation->lease->share;
}

/* In its heap's layout. */
static inline uint64_t allocation_offset(const struct allocation *allocation)
{
    bool is_in_own_pool = allocation->reservation && !allocation->slab;
    return allocation->block.start + (is_in_own_pool ? allocation->reservation->offsets->start : 0);
}

/* The backend's. */
uint64_t allocation_address(struct books *books, const struct allocation *allocation);

struct range {
    uint64_t lease_id, allocation_id, offset, size_bytes;
    const struct tenant *viewer;
    bool is_target;
};

/* The allocation that holds the range, if the lease holds it, the range lies within it, and it may
 * be written where it is a target. */
gpupool_error *allocation_resolve(struct books *books, const struct range *range,
                                  struct allocation **out);

/* ---- sharing.c ---- */

/* Makes a plain allocation shared. */
gpupool_error *sharing_begin(struct books *books, struct allocation *allocation);
/* After it has lost a holder: it may now be orphaned, or freed. */
void sharing_review(struct books *books, struct allocation *allocation);
/* Adds to the tenant's count of holds, unless that would pass the limit. */
gpupool_error *holds_charge(struct tenant *tenant, uint64_t count);
/* Fills in and links a hold from malloc, which the tenant's count must include already. */
void hold_add(struct books *books, struct hold *hold, struct lease *lease,
              struct allocation *allocation);
void hold_drop(struct books *books, struct hold *hold);
/* An allocation that a lease of this share could hold. */
gpupool_error *sharing_require(struct share *share, uint64_t id, struct allocation **out);
/* All or none. */
gpupool_error *lease_hold(struct books *books, struct lease *lease,
                          struct allocation *const *allocations, size_t count);

/* The mappable allocation that the lease holds. */
gpupool_error *mapping_check(struct books *books, const struct range *range,
                             struct allocation **out);
/* A mapping keeps its allocation's memory until it is closed, whatever else happens. */
gpupool_error *mapping_open(struct books *books, const struct range *range, struct mapping **out);
void mapping_close(struct books *books, struct mapping *mapping);

/* ---- names.c ---- */

struct name *name_find(struct share *share, const char *text);
struct name *name_after(struct books *books, const struct tenant *viewer, uint64_t id);
/* Gives a sealed name, which the lease then holds, or one that the lease is to write. NOT_FOUND if
 * there is neither, which waiting may cure. */
gpupool_error *name_open(struct books *books, struct lease *lease, const char *text,
                         bool may_create, struct name **out);

struct name_contents {
    const uint64_t *allocation_ids;
    size_t count;
    const void *metadata;
    size_t metadata_bytes;
    uint64_t linger;
    bool is_kept;
};

gpupool_error *name_seal(struct books *books, struct lease *lease, const char *text,
                         const struct name_contents *contents);
void name_delete(struct books *books, struct name *name);
/* After its hold_count has changed. Its linger counts from the last time that it `was_used`. */
void name_review(struct books *books, struct name *name, bool was_used);

static inline void *name_metadata(const struct name *name)
{
    return name->allocations + name->count;
}
