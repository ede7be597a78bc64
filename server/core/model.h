/* What the books of one device consist of. */
#pragma once

#include <sys/queue.h>

#include "common/counters.h"
#include "server/core/dirty.h"
#include "server/core/labels.h"
#include "server/core/plan.h"
#include "server/core/tenant.h"

RB_HEAD(leases_by_id, lease);
RB_HEAD(leases_by_deadline, lease);
RB_HEAD(leases_in_share, lease);
RB_HEAD(holdings, holding);
RB_HEAD(holds_in_lease, hold);
RB_HEAD(holds_in_family, hold);
RB_HEAD(allocations_by_offset, allocation);
RB_HEAD(allocations_by_id, allocation);
RB_HEAD(allocations_in_lease, allocation);
RB_HEAD(names_by_id, name);
RB_HEAD(names_by_text, name);
RB_HEAD(names_by_deadline, name);
RB_HEAD(reservations, reservation);

struct usage {
    uint64_t active_bytes, requested_bytes, count;
};

/* All that one tenant has on the device. Allocations and names are found only through it, so no
 * search can turn up another tenant's. */
struct share {
    struct tenant *tenant;
    struct leases_in_share leases;
    struct allocations_by_id allocations;
    struct names_by_id names;
    struct names_by_text names_by_text;
    struct holdings rankings[HEAP_COUNT];
    uint64_t used_bytes; /* Its reservations, and the allocations that draw on none. */
    uint64_t wrapped_bytes, live_leases, num_quota_refusals;
    SLIST_ENTRY(share) in_books;
};

/* What one lease holds of one heap. While that has any bytes, it is in its share's ranking. */
struct holding {
    struct lease *lease;
    struct usage usage;
    RB_ENTRY(holding) by_size;
};

/* Memory of the device heap that is kept free for a lease. It outlives the lease for as long as
 * any block that drew on it does. */
struct reservation {
    struct lease *lease; /* NULL once that has ended. */
    const struct share *share;
    uint64_t size_bytes;
    struct pool pool;
    uint64_t slab_bytes;    /* These and the pool's extents are what is drawn. */
    uint64_t active_bytes;  /* Of the live allocations that draw on it. */
    uint64_t undrawn_bytes; /* As last added to the books' total. */
    struct span *offsets;   /* Where the pool lies in the heap's layout. */
    bool is_external, is_closing;
    RB_ENTRY(reservation) by_offset;
    LIST_ENTRY(reservation) in_closing;
};

struct lease {
    uint64_t id;
    uint64_t ttl, deadline; /* On the lease clock. */
    uint64_t created_at;    /* On the wall clock. */
    struct labels *labels;
    struct share *share;
    struct lease *parent;
    struct reservation *reservation; /* Its own, or its parent's. */
    uint64_t limit_bytes;            /* 0 for none. */
    uint64_t held_bytes;             /* With its children's, each byte once. */
    uint64_t drawing_bytes;          /* Of its plain allocations, what draws on the reservation. */
    struct holding holdings[HEAP_COUNT];
    struct allocations_in_lease allocations; /* The plain ones. */
    struct holds_in_lease holds;             /* The shared ones. */
    struct holds_in_family family_holds;     /* Unless it is a child: those and its children's. */
    LIST_HEAD(, lease) children;
    LIST_HEAD(, name) drafts; /* The names that it is writing. */
    bool ended;               /* Then it is kept only until its allocations have been reclaimed. */
    RB_ENTRY(lease) by_id, by_deadline, in_share;
    LIST_ENTRY(lease) in_parent;
    STAILQ_ENTRY(lease) in_ended;
};

/* Memory outside any pool, behind one allocation: a mappable one's, or a client's own. It is never
 * used again, since a process that had it cannot be made to give it back. */
struct slab {
    uint64_t address, handle; /* The backend's. */
    struct span *offsets;     /* Its size, and where it lies in the heap's layout. */
    enum heap_kind heap;
    bool is_wrapped, is_counted;
    struct tenant *tenant;
    struct reservation *reservation;
    STAILQ_ENTRY(slab) in_dropped;
};

struct hold {
    uint64_t allocation_id;
    struct allocation *allocation;
    struct lease *lease;
    RB_ENTRY(hold) in_lease, in_family;
    LIST_ENTRY(hold) in_sharing;
};

struct mapping {
    struct allocation *allocation;
    uint64_t lease_id, parent_lease_id; /* Through which it was made. */
    struct labels *labels;
    LIST_ENTRY(mapping) in_sharing, in_books;
};

/* Who keeps a shared allocation alive. */
struct sharing {
    struct share *share;
    LIST_HEAD(, hold) holds;
    LIST_HEAD(, mapping) mappings;
    struct name *name;
    uint64_t hold_count, mapping_count;
    bool is_sealed, is_orphaned;
};

struct allocation_spec {
    uint64_t size_bytes, alignment, element_size;
    enum heap_kind heap;
    bool is_mappable, is_wrapped;
    const char *label, *element_type;
};

/* A plain allocation has one lease, which can drop a million of them in one step. It becomes
 * shared, for good, when anything else may come to hold it. */
struct allocation {
    uint64_t id;
    struct allocation_spec spec;
    struct {
        uint64_t start, size;
    } block; /* In its pool's addresses, or its slab's offsets. */
    struct slab *slab;
    struct reservation *reservation; /* What it draws on. */
    struct lease *lease;             /* It has this, or else a sharing. */
    struct sharing *sharing;
    struct dirty dirty;
    uint16_t pins, write_pins; /* Pieces of transfers that are touching it now. */
    bool was_miss;
    RB_ENTRY(allocation) by_id, by_offset, in_lease;
    union {
        /* The pool's record of the block, until the commit. Keeping it would add a third to what a
         * live allocation costs, so at the end this struct's own memory takes its place. */
        struct span *span;
        STAILQ_ENTRY(allocation) in_retired;
    };
    char text[];
};

struct name {
    uint64_t id;
    const char *text;
    struct share *share;
    struct lease *writer; /* NULL once it is sealed. */
    uint64_t writer_id, created_at;
    struct labels *labels;
    struct allocation **allocations; /* The metadata follows them. */
    size_t count, metadata_bytes;
    uint64_t hold_count;       /* On all of its allocations. */
    uint64_t linger, deadline; /* On the lease clock. */
    bool is_kept, is_lingering;
    RB_ENTRY(name) by_id, by_text, by_deadline;
    LIST_ENTRY(name) in_writer;
};

struct heap {
    struct pool pool; /* The one that all leases share. */
    /* Slabs and reservations' pools are "outer". In the layout they follow the shared pool. */
    struct ranges outer_offsets;
    uint64_t outer_reserved_bytes, outer_active_bytes;
    struct allocations_by_offset allocations;
    struct usage usage;
    uint64_t peak_active_bytes, peak_reserved_bytes, pool_hits, pool_misses, num_oom;
    uint64_t orphaned_bytes, extents_created;
};

/* A lease and some bytes of its. */
struct holder {
    uint64_t id, bytes;
    struct labels *labels;
    const struct tenant *tenant;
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

enum lease_fate { LEASE_EXPIRED, LEASE_REVOKED, LEASE_LOST };

struct books_config {
    uint64_t heap_bytes[HEAP_COUNT]; /* Each budget; 0 for a heap that the device lacks. */
    bool can_map[HEAP_COUNT];
    uint64_t headroom_bytes, granule_bytes;
    uint64_t slack_bytes; /* The last of what the driver calls free, which no plan counts on. */
    /* Every id leaves this remainder when divided by the count, so an id names its device. */
    uint32_t device_index, device_count;
    uint64_t (*random)(void);
    /* Optional: told of each lease that is about to end against its owner's will. */
    void (*on_loss)(const struct books_config *config, const struct lease *lease,
                    enum lease_fate fate, const gpupool_error *why);
};

struct books {
    struct books_config config;
    uint64_t now, wall_now;
    char failure[512]; /* Why the device is unavailable; empty while it works. */

    struct heap heaps[HEAP_COUNT];
    SLIST_HEAD(, share) shares;
    struct leases_by_id leases;
    struct leases_by_deadline deadlines;
    struct names_by_deadline lingering;
    LIST_HEAD(, mapping) mappings;
    uint64_t name_count;

    struct reservations reservations;
    uint64_t undrawn_bytes, undrawn_external_bytes; /* The first includes the second. */
    uint64_t external_count;

    /* These hold memory that already counts as free, oldest first. */
    STAILQ_HEAD(, lease) ended;
    STAILQ_HEAD(, allocation) retired; /* Dirty or pinned, so not yet back in the pool. */
    STAILQ_HEAD(, slab) dropped;       /* For the backend to release. */
    LIST_HEAD(, reservation) closing;  /* Ended, with extents or addresses to give back. */
    uint64_t unreclaimed_count, retired_count, dropped_count;

    /* The driver's free memory plus what the daemon holds of it, which its changes leave the same.
     */
    uint64_t free_and_reserved_bytes;
    /* The most that was since there was last no external reservation. */
    uint64_t external_baseline_bytes;
    struct activity activity;
    struct event events[MAX_EVENTS]; /* A ring. */
    uint64_t event_count;            /* Ever. */
};
