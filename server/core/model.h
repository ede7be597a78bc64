/* What the ledger of one device consists of.
 *
 * ---- The nouns ----
 *
 * tenant          Who pays. It spans all devices (tenant.h), and has an account in each ledger.
 * lease           A client's right to hold memory on one device. It ends unless it is renewed. A
 *                 parent and its children are a family, and the children end with the parent.
 * allocation      Memory that a client asked for. Its block is the addresses that it occupies.
 * heap            One kind of memory: device, pinned, managed or write-combined.
 * pool            Hands out blocks, and maps extents of physical memory beneath them (pool.h).
 *                 Each heap has one that all leases share, and each reservation has its own.
 * dedicated       Memory outside any pool, for one mappable or wrapped allocation.
 * reservation     An amount of the device heap that is kept free for one family.
 * hold            A lease's claim on a shared allocation.
 * mapping         A process's direct access to a mappable allocation. It cannot be taken back.
 * name            Sealed allocations and their metadata, which other leases can open by a text.
 * outer memory    All of a heap but its shared pool: dedicated memory, and reservations' pools.
 * layout          One line of offsets for a whole heap, as `gpupool map` draws it: first the shared
 *                 pool, and then the outer memory.
 * cache           Values under keys, on extents that nothing else needs (cache/model.h).
 * record          What the journal, if there is one, says of a live thing (records.h).
 * receipt         The answer to a call, recorded so that a retry after a restart gets it too.
 * key             A lease's lasting name, by which it can be adopted.
 * guest           A caller who shows a lease's token (tokens.h). Its leases are that one's
 *                 children, and that family is confined: it allocates only from its reservation.
 * scope           Whose things a call may find: everyone's, one tenant's, or one guest's.
 *
 * ---- Who owns whom ----
 *
 *   ledger
 *    +-- heap, one of each kind --- the shared pool --- extents
 *    +-- reservation --- its own pool --- extents
 *    +-- tenant_account, one for each tenant
 *         +-- events and receipts
 *         +-- lease
 *         |    +-- child leases
 *         |    +-- plain allocations
 *         |    +-- holds ----------------+
 *         |    +-- names, until sealed   |
 *         +-- sealed names --------------+--> shared allocation --- shared_owners
 *                                        |     +-- dedicated memory, if it is mappable or wrapped
 *   a client's process --- mappings -----+
 *
 * A plain allocation has one owner, its lease. A shared one lasts as long as any of the three kinds
 * of arrow points at it. A reservation is made for a lease, but belongs to the ledger, since a
 * shared block in it can outlive that lease.
 *
 * ---- An allocation's states ----
 *
 *   unplaced <--> placed            In an alloc_batch. It has no id, and no counter includes it.
 *                   |
 *                   | commit
 *          +--------+--------+
 *          v                 v
 *        plain ---------> shared    Live. Another lease's hold, or a name, makes a plain one
 *        |   |             |   |    shared. One with dedicated memory is shared from the start.
 *        |   |             |   v
 *        |   |             | orphaned   Only mappings are left. Its tenant still pays for it.
 *        |   v             |   |
 *        | unreclaimed     |   |    Its lease has ended, so it counts as freed. The device's
 *        |   |             |   |    thread retires these a few hundred at a time.
 *        v   v             v   v
 *        +---+-> retired <-+---+    Freed, and in no tree. It waits until no transfer pins it and
 *                 |     ^           its dirty bytes are cleared. A clean, unpinned one skips this.
 *                 |     v
 *                 |   uncleared     The clear failed. It is tried again every 2 s.
 *                 v
 *                gone               Its block is back in the pool, all zero, or its dedicated
 *                                   memory is `dropped`, and waits for the backend to release it.
 *
 * ---- A reservation's figures ----
 *
 *   |<------------------------------------ size ------------------------------------->|
 *   |<--------- drawn --------->|<-------------------- unbacked --------------------->|
 *   |<-- active -->|<- cache -->|<-- credited -->|<------------- undrawn ------------>|
 *
 * Drawn is what the daemon holds of the driver for it. The job of an external reservation also
 * takes memory through CUDA itself: credited is what it has reported of that, as far as the driver
 * bears it out. The undrawn rest is promised, so no pool may take it. Guessable is as much of the
 * undrawn as the job may have taken without saying so. What an ended reservation's last blocks keep
 * of its extents, beyond their own size, is stranded.
 *
 * ---- What always holds ----
 *
 * - The device's lock guards all of this. Only a tenant's own counts are atomic, since all devices
 *   share them.
 * - Free memory in a pool is all zero, and no two blocks overlap.
 * - Each total equals the sum of what it counts. ledger_check recounts them all. */
#pragma once

#include <sys/queue.h>

#include "common/counters.h"
#include "server/core/cache/model.h"
#include "server/core/dirty.h"
#include "server/core/labels.h"
#include "server/core/origin.h"
#include "server/core/scope.h"
#include "server/core/tokens.h"
#include "server/journal/journal.h"
#include "server/pool/plan.h"

RB_HEAD(leases_by_id, lease);
RB_HEAD(leases_by_deadline, lease);
RB_HEAD(leases_in_account, lease);
RB_HEAD(leases_by_key, lease);
RB_HEAD(accounts_by_tenant, tenant_account);
RB_HEAD(heap_usages, lease_heap_usage);
RB_HEAD(holds_in_lease, hold);
RB_HEAD(holds_in_family, hold);
RB_HEAD(allocations_by_offset, allocation);
RB_HEAD(allocations_by_id, allocation);
RB_HEAD(allocations_in_lease, allocation);
RB_HEAD(names_by_id, name);
RB_HEAD(names_by_text, name);
RB_HEAD(names_by_deadline, name);
RB_HEAD(name_heap_usages, name_heap_usage);
RB_HEAD(evictables, evictable);
RB_HEAD(reservations, reservation);

struct ledger;

/* Whether something joins a count or leaves it. */
enum ledger_change { LEDGER_ADD, LEDGER_REMOVE };

/* Of some allocations: their blocks' sizes, the sizes that were asked for, and how many. */
struct usage {
    uint64_t active_bytes, requested_bytes, count;
};

/* A lease, and how much it holds or asked for. */
struct holder_summary {
    uint64_t id, bytes;
    struct labels *labels;
    const struct tenant *tenant;
    uint64_t guest_id;
};

/* A name that no lease holds, and how much it takes of one heap. */
struct unheld_name {
    char *text;
    uint64_t bytes;
    const struct tenant *tenant;
    bool is_evictable;
};

/* What a request can lack, as bits: the memory of each heap, and quota. */
enum { LACK_OF_QUOTA = 1 << HEAP_COUNT, LACK_COUNT = HEAP_COUNT + 1 };

static inline unsigned lack_of_memory(enum heap_kind heap)
{
    return 1U << heap;
}

enum event_kind { EVENT_REFUSED = 1, EVENT_LEASE_LOST, EVENT_EVICTED, EVENT_OVERRUN };
enum { MAX_EVENTS = 512, EVENT_HOLDERS = 3 };

struct event {
    uint64_t id;
    uint64_t time; /* On the wall clock. */
    enum event_kind kind;
    gpupool_error *error;
    enum heap_kind heap;
    struct holder_summary subject, holders[EVENT_HOLDERS];
    size_t holder_count;
    struct unheld_name unheld[EVENT_HOLDERS]; /* Of a refusal. The texts are copies. */
    size_t unheld_count;
    uint64_t unheld_bytes;
    char *name; /* Of an eviction. */
};

/* All that one tenant has on the device. Allocations and names are found only through it, so no
 * search can turn up another tenant's. */
struct tenant_account {
    struct tenant *tenant;
    struct leases_in_account leases;
    struct leases_by_key keyed_leases;
    struct allocations_by_id allocations;
    struct names_by_id names;
    struct names_by_text names_by_text;
    struct heap_usages rankings[HEAP_COUNT];
    uint64_t used_bytes;      /* Its reservations, and the allocations that draw on none. */
    uint64_t evictable_bytes; /* What evicting would take off that, as of the ledger's `gain`. */
    uint64_t unused_evictables;
    struct name_heap_usages unheld[HEAP_COUNT];
    uint64_t unheld_bytes[HEAP_COUNT];
    uint64_t wrapped_bytes, live_leases, num_quota_refusals;
    struct tenant_cache *cache; /* NULL until it first uses that. */
    SLIST_ENTRY(tenant_account) in_ledger;
    RB_ENTRY(tenant_account) by_tenant;
    STAILQ_HEAD(, receipt) receipts; /* The oldest first. */
    uint64_t receipt_count, receipt_bytes;
    uint64_t serial;
    struct record record;
    uint64_t event_count; /* Ever. */
    /* A ring of MAX_EVENTS, so no tenant's push out another's. Most tenants touch little of it. */
    struct event events[];
};

/* What one lease holds of one heap. While that has any bytes, it is in its account's ranking. */
struct lease_heap_usage {
    struct lease *lease;
    struct usage usage;
    RB_ENTRY(lease_heap_usage) by_size;
};

/* What follows from a job's last report. It is all zero without one. */
struct usage_report {
    uint64_t own_bytes;  /* What the job had surely taken through CUDA. */
    uint64_t used_bytes; /* That, and the live allocations that drew on the reservation. */
    uint64_t lapses_at;  /* On the lease clock. */
};

/* Memory of the device heap that is kept free for a lease. It outlives the lease for as long as
 * any block that drew on it does. */
struct reservation {
    struct lease *lease; /* NULL once that has ended. */
    const struct tenant_account *account;
    uint64_t size_bytes;
    uint64_t guest_id; /* Of its lease's token, or 0. */
    struct pool pool;
    uint64_t dedicated_bytes; /* These and the pool's extents are what is drawn. */
    uint64_t active_bytes;    /* Of the live allocations that draw on it. */
    /* As last added to the ledger's totals: what is surely not drawn, and of that what other
     * processes may have drawn. */
    uint64_t undrawn_bytes, guessable_bytes;
    uint64_t unbacked_bytes; /* Likewise: its size, less what the daemon holds for it. */
    struct span *offsets;    /* Where the pool lies in the heap's layout. */
    bool is_external, is_closing;

    struct usage_report report;
    uint64_t credited_bytes;    /* Of the report's own_bytes, what counts as drawn. */
    uint64_t guess_limit_bytes; /* How much the job may have taken besides. */
    uint64_t mapped_bytes;      /* Of the device heap, by the lease and its children. */
    uint64_t peak_mapped_bytes; /* Since the last report. */
    uint64_t report_sequence;
    bool was_measured, has_overrun; /* Ever. */
    TAILQ_ENTRY(reservation) in_measured;
    RB_ENTRY(reservation) by_offset;
    LIST_ENTRY(reservation) in_closing;
    uint64_t serial;
    struct record record;
};

struct lease {
    uint64_t id;
    uint64_t ttl, deadline; /* On the lease clock. */
    uint64_t created_at;    /* On the wall clock. */
    struct labels *labels;
    const char *key;           /* Empty if it has none. */
    struct lease_token *token; /* Or NULL. */
    struct tenant_account *account;
    struct lease *parent;
    struct reservation *reservation; /* Its own, or its parent's. */
    uint64_t limit_bytes;            /* 0 for none. */
    uint64_t held_bytes;             /* With its children's, each byte once. */
    uint64_t drawing_bytes;          /* Of its plain allocations, what draws on the reservation. */
    struct lease_heap_usage heap_usages[HEAP_COUNT];
    struct allocations_in_lease allocations; /* The plain ones. */
    struct holds_in_lease holds;             /* The shared ones. */
    struct holds_in_family family_holds;     /* Unless it is a child: those and its children's. */
    LIST_HEAD(, lease) children;
    LIST_HEAD(, name) drafts; /* The names that it is writing. */
    bool ended;               /* Then it is kept only until its allocations have been reclaimed. */
    bool has_lost_memory;     /* Only during a restore, which then ends it. */
    RB_ENTRY(lease) by_id, by_deadline, by_key, in_account;
    LIST_ENTRY(lease) in_parent;
    STAILQ_ENTRY(lease) in_ended;
    uint64_t serial;
    struct record record;
};

/* Memory outside any pool, behind one allocation: a mappable one's, or a client's own. It is never
 * used again, since a process that had it cannot be made to give it back. */
struct dedicated {
    uint64_t address, handle; /* The backend's. */
    /* In the vault, or 0: its own descriptor, and the one that mappings get a copy of. */
    uint64_t key, export_key;
    struct span *offsets; /* Its size, and where it lies in the heap's layout. */
    enum heap_kind heap;
    bool is_wrapped, is_counted;
    struct tenant *tenant;
    struct reservation *reservation;
    STAILQ_ENTRY(dedicated) in_dropped;
};

/* A lease's claim on a shared allocation. */
struct hold {
    uint64_t allocation_id;
    struct allocation *allocation;
    struct lease *lease;
    struct origin origin; /* Of the latest Hold or OpenName that asked for it. */
    RB_ENTRY(hold) in_lease, in_family;
    LIST_ENTRY(hold) in_owners;
    struct record record;
};

/* A process has the allocation's memory, until its connection to the map socket ends. */
struct mapping {
    struct allocation *allocation;
    uint64_t lease_id, parent_lease_id; /* Through which it was made. */
    uint64_t job_lease_id;              /* Under which its process says that it runs, or 0. */
    struct labels *labels;
    uint64_t connection_key; /* In the vault, or 0. */
    bool is_answered;        /* Its process has been sent the descriptor. */
    LIST_ENTRY(mapping) in_owners, in_ledger;
    struct record record;
};

/* Who keeps a shared allocation alive. */
struct shared_owners {
    struct tenant_account *account;
    LIST_HEAD(, hold) holds;
    LIST_HEAD(, mapping) mappings;
    struct name *name;
    uint64_t hold_count, mapping_count;
    bool is_sealed, is_orphaned;
};

/* What a client asks for. */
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
    struct origin origin;
    struct allocation_spec spec;
    struct {
        uint64_t start, size;
    } block; /* In its pool's addresses, or its dedicated memory's offsets. */
    struct dedicated *dedicated;
    struct reservation *reservation; /* What it draws on. */
    struct lease *lease;             /* It has this, or else shared_owners. */
    struct shared_owners *shared_owners;
    struct dirty dirty;
    struct record record;
    RB_ENTRY(allocation) by_id, by_offset, in_lease;
    union {
        /* The pool's record of the block, until the commit. Keeping it would add a third to what a
         * live allocation costs, so at the end this struct's own memory takes its place. */
        struct span *span;
        STAILQ_ENTRY(allocation) in_retired;
    };
    uint16_t pins, write_pins; /* Pieces of transfers that are touching it now. */
    bool was_miss;
    char text[]; /* It starts in the struct's padding, where empty texts cost nothing. */
};

/* Allocations that are evicted together. See eviction.h. */
struct evictable {
    struct tenant_account *account;
    struct allocation **allocations;
    size_t count;
    /* Frees them, ends this and tells whom it concerns. It takes the error. */
    void (*evict)(struct ledger *ledger, struct evictable *evictable, gpupool_error *why);
    uint64_t last_use; /* On the ledger's count of uses. */
    bool is_unused;    /* Nothing else keeps any of its allocations. */
    RB_ENTRY(evictable) by_last_use;
};

/* Neighbouring blocks of one pool. */
struct pool_interval {
    struct pool *pool;
    const struct reservation *reservation; /* The pool's, if it has one. */
    struct interval where;
};

/* What evicting some evictables would give back. */
struct eviction_gain {
    uint64_t bytes[HEAP_COUNT];
    uint64_t dedicated_bytes[HEAP_COUNT], shared_pool_bytes[HEAP_COUNT]; /* Of those. */
    struct pool_interval *intervals; /* By pool, and then by address. */
    size_t interval_count;
};

/* What a name has of one heap. */
struct name_heap_usage {
    struct name *name;
    uint64_t bytes;
    RB_ENTRY(name_heap_usage) by_size;
};

/* A draft while it has a writer. Once sealed, it lasts while held or kept, and then lingers. */
struct name {
    uint64_t id;
    const char *text;
    struct tenant_account *account;
    struct lease *writer; /* NULL once it is sealed. */
    uint64_t writer_id, created_at;
    struct labels *labels;
    struct allocation **allocations; /* The metadata follows them. */
    size_t count, metadata_bytes;
    uint64_t hold_count, mapping_count; /* On all of its allocations. */
    uint64_t linger, deadline;          /* On the lease clock. */
    bool is_kept, is_lingering, is_evictable, is_unheld;
    struct name_heap_usage heap_usages[HEAP_COUNT];
    struct evictable evictable;
    RB_ENTRY(name) by_id, by_text, by_deadline;
    LIST_ENTRY(name) in_writer;
    uint64_t serial;
    struct record record, use_record;
};

struct heap {
    struct pool pool; /* The one that all leases share. */
    /* The offsets of the layout that no outer memory has taken. */
    struct span_set outer_offsets;
    uint64_t outer_reserved_bytes, outer_active_bytes;
    struct allocations_by_offset allocations;
    struct usage usage;
    uint64_t peak_active_bytes, peak_reserved_bytes, pool_hits, pool_misses, num_oom;
    uint64_t orphaned_bytes, unheld_bytes, extents_created;
};

/* Why a lease ended against its owner's will. */
enum lease_fate { LEASE_EXPIRED, LEASE_REVOKED, LEASE_LOST };

enum { ID_SLOTS = 64 };

struct ledger_config {
    uint64_t device_bytes;
    uint64_t heap_bytes[HEAP_COUNT]; /* Each budget; 0 for a heap that the device lacks. */
    /* A larger budget that a heap has had. Its blocks cannot move, so it keeps those addresses. */
    uint64_t former_heap_bytes[HEAP_COUNT];
    bool can_map[HEAP_COUNT];
    uint64_t cache_bytes; /* The most that the cache's pages may have. */
    uint64_t
        cache_index_bytes; /* And its entries of the host's memory, which tenants share equally. */
    uint64_t headroom_bytes, granule_bytes;
    bool saves_small_extents[HEAP_COUNT]; /* Only so many may exist in these heaps. */
    uint64_t slack_bytes; /* The last of what the driver calls free, which no plan counts on. */
    uint32_t device_index;
    /* Every id leaves this remainder when divided by ID_SLOTS, so an id names its device. Unlike
     * the index, it stays the same when other devices come or go. */
    uint32_t id_slot;
    uint64_t (*random)(void);
    struct token_store *tokens;
    /* Optional: told of each lease that is about to end against its owner's will. */
    void (*on_loss)(const struct ledger_config *config, const struct lease *lease,
                    enum lease_fate fate, const gpupool_error *why);
    /* Likewise, of each name that is about to be evicted. */
    void (*on_eviction)(const struct ledger_config *config, const struct name *name,
                        const gpupool_error *why);
    /* Of each name that a restore cannot bring back. */
    void (*on_name_loss)(const struct ledger_config *config, const struct tenant *tenant,
                         const char *text, const gpupool_error *why);
    /* And of each lease's first overrun. */
    void (*on_overrun)(const struct ledger_config *config, const struct lease *lease,
                       const gpupool_error *why);
};

struct ledger {
    struct ledger_config config;
    uint64_t now, wall_now;
    char failure[512]; /* Why the device is unavailable; empty while it works. */

    struct heap heaps[HEAP_COUNT];
    SLIST_HEAD(, tenant_account) accounts;
    struct accounts_by_tenant accounts_by_tenant;
    struct leases_by_id leases;
    struct leases_by_deadline deadlines;
    struct names_by_deadline lingering;
    LIST_HEAD(, mapping) mappings;
    uint64_t name_count, evictable_name_count;

    struct evictables evictables; /* The unused ones. */
    uint64_t use_count;           /* Ever. */
    struct eviction_gain gain;    /* Read it through ledger_eviction_gain. */
    bool is_gain_stale;

    struct cache cache;

    struct reservations reservations;
    uint64_t undrawn_bytes, guessable_bytes; /* The first includes the second. */
    uint64_t unbacked_bytes;
    TAILQ_HEAD(, reservation) measured; /* The first lapses first. */
    uint64_t measured_own_bytes, credited_bytes;

    /* These hold memory that already counts as free, oldest first. */
    STAILQ_HEAD(, lease) ended;
    STAILQ_HEAD(, allocation) retired;   /* Dirty or pinned, so not yet back in the pool. */
    STAILQ_HEAD(, allocation) uncleared; /* Their clear failed, so they count as unusable. */
    uint64_t clears_again_at;
    STAILQ_HEAD(, dedicated) dropped; /* For the backend to release. */
    LIST_HEAD(, reservation) closing; /* Ended, with extents or addresses to give back. */
    uint64_t unreclaimed_count, retired_count, dropped_count;

    /* The driver's free memory plus what the daemon holds of it. Only other processes change it. */
    uint64_t free_and_reserved_bytes;
    /* Its highest value, less the growth that no reservation explained when a new one began. */
    uint64_t external_baseline_bytes;
    struct activity activity;
    uint64_t event_count; /* Ever. */

    struct journal
        *journal; /* Or NULL. Whoever sets it, before the first change, also closes it. */
    uint64_t serial_count, restore_count;
};
