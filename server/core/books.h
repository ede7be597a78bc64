/* The books of one device: its heaps, its leases, their allocations and the counters.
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
RB_HEAD(holdings, holding);
RB_HEAD(allocations_by_address, allocation);
RB_HEAD(allocations_by_id, allocation);
RB_HEAD(allocations_in_lease, allocation);

struct usage {
    uint64_t active_bytes, requested_bytes, count;
};

/* What one lease holds of one heap. While that is anything, it is in the heap's ranking. */
struct holding {
    struct lease *lease;
    struct usage usage;
    RB_ENTRY(holding) by_size;
};

struct lease {
    uint64_t id;
    uint64_t ttl, deadline; /* On the lease clock. */
    uint64_t created_at;    /* On the wall clock. */
    struct labels *labels;
    struct holding holdings[HEAP_COUNT];
    struct allocations_in_lease allocations;
    bool ended; /* Then it is kept only until its allocations have been reclaimed. */
    RB_ENTRY(lease) by_id, by_deadline;
    STAILQ_ENTRY(lease) in_ended;
};

struct allocation_spec {
    uint64_t size_bytes, alignment, element_size;
    enum heap_kind heap;
    const char *label, *element_type;
};

struct allocation {
    uint64_t id;
    struct allocation_spec spec;
    struct span *block;
    struct lease *lease;
    struct dirty dirty;
    uint32_t pins; /* Pieces of transfers that are touching it now. */
    bool was_miss;
    RB_ENTRY(allocation) by_id, by_address, in_lease;
    STAILQ_ENTRY(allocation) in_retired;
    char text[];
};

struct heap {
    struct pool pool;
    struct allocations_by_address allocations;
    struct holdings ranking;
    struct usage usage;
    uint64_t peak_active_bytes, peak_reserved_bytes, pool_hits, pool_misses, num_oom;
};

/* A lease and some bytes of its. */
struct holder {
    uint64_t id, bytes;
    struct labels *labels;
};

enum event_kind { EVENT_REFUSED = 1, EVENT_LEASE_LOST };
enum { MAX_EVENTS = 512, EVENT_HOLDERS = 3 };

struct event {
    uint64_t id;
    uint64_t time; /* On the wall clock. */
    enum event_kind kind;
    gpupool_error *error;
    enum heap_kind heap;
    struct holder subject, holders[EVENT_HOLDERS];
    size_t holder_count;
};

/* What counts against the limits that hold across all devices. */
struct account {
    _Atomic uint64_t leases, allocations;
};

struct books_config {
    uint64_t heap_bytes[HEAP_COUNT]; /* Each budget; 0 for a heap that the device lacks. */
    uint64_t headroom_bytes, granule_bytes;
    /* Every id leaves this remainder when divided by the count, so an id names its device. */
    uint32_t device_index, device_count;
    uint64_t (*random)(void);
    struct account *account;
    uint64_t slack_bytes; /* The last of what the driver calls free, which no plan counts on. */
};

struct books {
    struct books_config config;
    uint64_t now, wall_now;
    char failure[512]; /* Why the device is unavailable; empty while it works. */
    struct heap heaps[HEAP_COUNT];

    struct leases_by_id leases;
    struct leases_by_deadline deadlines;
    struct allocations_by_id allocations;

    /* Both queues hold memory that already counts as free, oldest first. */
    STAILQ_HEAD(, lease) ended;
    STAILQ_HEAD(, allocation) retired; /* Dirty or pinned, so not yet back in the pool. */
    uint64_t unreclaimed_count, retired_count;

    /* The driver's free memory plus what the pools hold of it, which their changes leave the same.
     */
    uint64_t free_and_reserved_bytes;
    struct activity activity;

    struct event events[MAX_EVENTS]; /* A ring. */
    uint64_t event_count;            /* Ever. */
};

/* ---- books.c ---- */

gpupool_error *books_init(struct books *books, const struct books_config *config);
void books_destroy(struct books *books);

/* Moves to a reading of the lease clock, and ends the leases that have run out. */
void books_advance(struct books *books, uint64_t now, uint64_t wall_now);

/* Makes the device unavailable for good, and ends its leases. */
void books_fail(struct books *books, const char *reason);

/* Only between plans, so that the sample and the pool agree. */
void books_set_driver_free(struct books *books, uint64_t free_bytes);

/* What a heap may ask of the driver. */
uint64_t books_room(const struct books *books, enum heap_kind heap);

/* What a heap could give in all, in however many pieces. */
uint64_t books_available(const struct books *books, enum heap_kind heap);

gpupool_error *books_require_heap(const struct books *books, enum heap_kind heap);

static inline enum heap_kind books_heap_of(const struct books *books, const struct plan *plan)
{
    return (enum heap_kind)(CONTAINER_OF(plan->pool, struct heap, pool) - books->heaps);
}

void books_commit_plan(struct books *books, struct plan *plan);
void books_read_counters(struct books *books, struct counters *out);
void books_reset_peaks(struct books *books);

/* ---- events.c ---- */

/* Adds to the history, with the heap's biggest holders, and passes the error on. The subject is the
 * lease that it befell, if there is one. */
gpupool_error *event_record(struct books *books, enum event_kind kind, struct holder subject,
                            enum heap_kind heap, gpupool_error *error);

/* The next one that is still remembered, or NULL. */
const struct event *event_after(const struct books *books, uint64_t id);
void events_clear(struct books *books);

/* Up to `most` leases, the largest first, whose labels are only lent. Returns how many. */
size_t heap_biggest_holders(struct heap *heap, struct holder *out, size_t most);

/* "lease 7 (job=x) holds 3GiB, ...", or nothing. */
void heap_describe_holders(struct heap *heap, char *out, size_t size);

/* ---- check.c ---- */

/* Recounts everything, while no batch or plan is open. NULL, or the first invariant that does not
 * hold. */
const char *books_check(struct books *books);

/* ---- lease.c ---- */

/* The lease takes the labels, on success. */
gpupool_error *lease_acquire(struct books *books, uint64_t ttl, struct labels *labels,
                             struct lease **out);

/* Only live leases are found. */
struct lease *lease_find(struct books *books, uint64_t id);
struct lease *lease_after(struct books *books, uint64_t id);
gpupool_error *lease_require(struct books *books, uint64_t id, struct lease **out);

/* On all heaps. */
struct usage lease_usage(const struct lease *lease);

void lease_renew(struct books *books, struct lease *lease);

/* Its allocations count as freed at once. Their memory returns through lease_reclaim. */
void lease_end(struct books *books, struct lease *lease);

/* Ends it against its owner's will, and records why. It takes the error. */
void lease_lose(struct books *books, struct lease *lease, gpupool_error *why);

/* Retires up to `most` allocations of ended leases, so that no call holds the lock for long. */
void lease_reclaim(struct books *books, uint64_t most);

/* ---- allocation.c ---- */

/* Allocations on their way. They are placed one by one, and count together at the commit. */
struct batch {
    uint64_t lease_id;
    struct allocation **items;
    size_t count, placed;
    uint64_t heap_bytes[HEAP_COUNT];
    enum heap_kind short_heap; /* Where it last lacked memory. */
    uint64_t planned_start;    /* Where the last plan made room for the next item, or NOWHERE. */
    bool keeps_to_cache;       /* The driver has refused, so plans must not make the pools grow. */
};

/* These two need no lock. A batch that is freed must be committed or hold no blocks. */
gpupool_error *batch_init(struct batch *batch, uint64_t lease_id,
                          const struct allocation_spec *specs, size_t count);
void batch_destroy(struct batch *batch);

/* Places items from ready memory until one does not fit. */
gpupool_error *batch_place(struct books *books, struct batch *batch);

/* Makes room for the next item: with a plan, which may need another after it, or else by placing it
 * wherever it fits, which leaves the plan empty. OUT_OF_MEMORY if neither is possible. */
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

/* The first in a heap that starts at or after an address. Its lease may have ended. */
struct allocation *allocation_from(struct heap *heap, uint64_t address);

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
