/* The books of one device: its pool, its leases, their allocations and the counters.
 *
 * Nothing here blocks, calls a backend or reads a clock. The caller holds the device's lock, gives
 * the time through books_advance, and carries out plans and clears. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "common/counters.h"
#include "server/core/dirty.h"
#include "server/core/labels.h"
#include "server/core/plan.h"

RB_HEAD(leases_by_id, lease);
RB_HEAD(leases_by_deadline, lease);
RB_HEAD(allocations_by_id, allocation);
RB_HEAD(allocations_in_lease, allocation);

struct usage {
    uint64_t active_bytes, requested_bytes, count;
};

struct lease {
    uint64_t id;
    uint64_t ttl, deadline; /* On the lease clock. */
    uint64_t created_at;    /* On the wall clock. */
    struct labels *labels;
    struct usage usage;
    struct allocations_in_lease allocations;
    bool ended; /* Then it is kept only until its allocations have been reclaimed. */
    RB_ENTRY(lease) by_id, by_deadline;
    STAILQ_ENTRY(lease) in_ended;
};

struct allocation {
    uint64_t id;
    uint64_t size_bytes, alignment;
    struct span *block;
    struct lease *lease;
    struct dirty dirty;
    uint32_t pins; /* Pieces of transfers that are touching it now. */
    RB_ENTRY(allocation) by_id, in_lease;
    STAILQ_ENTRY(allocation) in_retired;
    char label[];
};

/* What counts against the limits that hold across all devices. */
struct account {
    _Atomic uint64_t leases, allocations;
};

struct books_config {
    uint64_t total_bytes, headroom_bytes, granule_bytes;
    /* Every id leaves this remainder when divided by the count, so an id names its device. */
    uint32_t device_index, device_count;
    uint64_t (*random)(void);
    struct account *account;
};

struct books {
    struct books_config config;
    uint64_t now;
    char failure[512]; /* Why the device is unavailable; empty while it works. */
    struct pool pool;

    struct leases_by_id leases;
    struct leases_by_deadline deadlines;
    struct allocations_by_id allocations;

    /* Both queues hold memory that already counts as free, oldest first. */
    STAILQ_HEAD(, lease) ended;
    STAILQ_HEAD(, allocation) retired; /* Dirty or pinned, so not yet back in the pool. */
    uint64_t unreclaimed_count, retired_count;

    /* The driver's free memory plus the pool's own, which the pool's changes leave the same. */
    uint64_t free_and_reserved_bytes;
    struct usage usage;
    uint64_t peak_active_bytes, peak_reserved_bytes, num_allocs, num_oom;
};

/* ---- books.c ---- */

gpupool_error *books_init(struct books *books, const struct books_config *config);
void books_destroy(struct books *books);

/* Moves to a reading of the lease clock, and ends the leases that have run out. */
void books_advance(struct books *books, uint64_t now);

/* Makes the device unavailable for good, and ends its leases. */
void books_fail(struct books *books, const char *reason);

/* Only between plans, so that the sample and the pool agree. */
void books_set_driver_free(struct books *books, uint64_t free_bytes);

/* What the driver may be asked for. */
uint64_t books_room(const struct books *books);

void books_commit_plan(struct books *books, struct plan *plan);
void books_read_counters(struct books *books, struct counters *out);

/* ---- check.c ---- */

/* Recounts everything. `lent_bytes` is what open batches and plans hold. NULL, or the first
 * invariant that does not hold. */
const char *books_check(struct books *books, uint64_t lent_bytes);

/* ---- lease.c ---- */

/* The lease takes the labels, on success. */
gpupool_error *lease_acquire(struct books *books, uint64_t ttl, struct labels *labels,
                             uint64_t wall_now, struct lease **out);

/* Only live leases are found. */
struct lease *lease_find(struct books *books, uint64_t id);
struct lease *lease_after(struct books *books, uint64_t id);
gpupool_error *lease_require(struct books *books, uint64_t id, struct lease **out);

void lease_renew(struct books *books, struct lease *lease);

/* Its allocations count as freed at once. Their memory returns through lease_reclaim. */
void lease_end(struct books *books, struct lease *lease);

/* Retires up to `most` allocations of ended leases, so that no call holds the lock for long. */
void lease_reclaim(struct books *books, uint64_t most);

/* ---- allocation.c ---- */

struct allocation_spec {
    uint64_t size_bytes, alignment;
    const char *label;
};

/* Allocations on their way. They are placed one by one, and count together at the commit. */
struct batch {
    uint64_t lease_id;
    struct allocation **items;
    size_t count, placed;
    uint64_t total_bytes;
};

/* These two need no lock. A batch that is freed must be committed or hold no blocks. */
gpupool_error *batch_init(struct batch *batch, uint64_t lease_id,
                          const struct allocation_spec *specs, size_t count);
void batch_destroy(struct batch *batch);

/* Places items from ready memory until one does not fit. */
gpupool_error *batch_place(struct books *books, struct batch *batch);

/* Makes room for the next item: with a plan, or else by placing it wherever it fits, which leaves
 * the plan empty. OUT_OF_MEMORY if neither is possible. */
gpupool_error *batch_plan(struct books *books, struct batch *batch, struct plan *out);

/* Gives a fully placed batch to its lease, if that still lives. */
gpupool_error *batch_commit(struct books *books, struct batch *batch, uint64_t *out_ids);

/* Gives back the blocks that it has placed. */
void batch_abort(struct books *books, struct batch *batch);

/* Counts an aborted batch as refused for lack of memory, and gives the error with the figures. */
gpupool_error *batch_refuse(struct books *books, const struct batch *batch);

struct allocation *allocation_find(struct lease *lease, uint64_t id);

/* The next in id order, in one lease or, with NULL, the whole device. In the whole device it may
 * belong to a lease that has ended. */
struct allocation *allocation_after(struct books *books, struct lease *lease, uint64_t id);

void allocation_free(struct books *books, struct allocation *allocation);

/* Takes an allocation out of the trees and sends its block on the way back to the pool. */
void allocation_retire(struct books *books, struct allocation *allocation);

/* Ends the oldest retired allocation, after the attempt to clear it. */
void allocation_settle(struct books *books, bool is_clean);

struct range {
    uint64_t lease_id, allocation_id, offset, size_bytes;
};

/* The allocation that holds the range, if the lease holds it and the range lies within it. */
gpupool_error *allocation_resolve(struct books *books, const struct range *range,
                                  struct allocation **out);
