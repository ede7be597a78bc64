/* What the device should be like, by the rules of docs/design.md alone. It keeps plain arrays and
 * adds everything up afresh, and calls nothing of the core's. */
#pragma once

#include "tests/sim/runs.h"
#include "tests/sim/sim.h"

enum { TENANTS = 3, LEASES = 16, BLOCKS = 1024, NAMES = 3, NAME_BLOCKS = 3, MAPPINGS = 8 };

/* The last tenant never has a quota, and its callers may act as admins. */
enum { ADMIN = TENANTS - 1 };

/* X(name, limit): what a tenant may have on all devices together. */
#define TENANT_LIMITS(X) \
    X(leases, MAX_LEASES) \
    X(allocations, MAX_ALLOCATIONS) \
    X(holds, MAX_HOLDS) \
    X(dedicated_count, MAX_DEDICATED) \
    X(mappings, MAX_MAPPINGS) \
    X(names, MAX_NAMES) \
    X(evictable_allocations, MAX_EVICTABLE_ALLOCATIONS) \
    X(metadata_bytes, MAX_TENANT_METADATA_BYTES)

#define LIMIT_MEMBER(name, limit) uint64_t name;
struct tenant_counts {
    TENANT_LIMITS(LIMIT_MEMBER)
};

/* A slot keeps the id of an ended lease until it is used again. */
struct model_lease {
    uint64_t id, ttl, deadline, limit_bytes, created_at;
    size_t tenant;
    struct model_lease *parent;
    bool is_live, is_abandoned;

    uint64_t reserve_bytes, pool_base;
    bool is_external;
    bool is_confined; /* It, or its parent, has a token. */
    bool has_freed;   /* Or done anything else that voids the reservation's promise. */
    struct moment asked_at;
    uint64_t others_grown_bytes; /* As of then. */
};

struct model_name {
    bool exists, is_kept, is_evictable;
    struct model_lease *writer;
    uint64_t writer_id, linger, deadline;
    uint64_t used_at; /* The step. */
    uint64_t ids[NAME_BLOCKS];
    size_t count, metadata_bytes;
    uint8_t metadata_value;
};

struct block {
    uint64_t id, address, size_bytes, rounded_bytes, alignment;
    struct origin origin;
    size_t tenant;
    enum heap_kind heap;
    bool is_mappable, is_wrapped, is_sealed;
    bool is_live;     /* Otherwise it is kept only while a transfer is inside it. */
    uint32_t holders; /* A bit for each slot of a lease. */
    struct model_name *name;
    uint64_t outlived_bytes;    /* The size of the ended reservation that it drew on. */
    struct model_lease *source; /* The live lease whose reservation it draws on. */
    uint64_t mappings, pins, write_pins;
    struct runs contents;
    bool is_lost, is_refused; /* Only during a restart. */
};

struct model_mapping {
    struct mapping *real; /* NULL for a free slot. */
    struct block *block;
    uint64_t lease_id, connection_key;
    bool is_ready; /* The client has its descriptor. */
    bool is_lost;  /* Only during a restart. */
};

struct model_tenant {
    struct tenant real;
    uint64_t quota_bytes, quota_refusals;
    struct tenant_counts elsewhere; /* On other devices. */
    struct model_name names[NAMES];
};

struct model_heap {
    uint64_t allocs, frees, ooms, peak_bytes, sure_hits, sure_misses;
};

struct model {
    uint64_t now;
    bool has_failed;
    /* A lease or a name has ended by itself since the journal's last commit. */
    bool has_unseen_ends;
    struct model_tenant tenants[TENANTS];
    struct model_lease leases[LEASES];
    struct block *blocks[BLOCKS];
    size_t block_count;
    struct model_mapping mappings[MAPPINGS];
    struct model_heap heaps[HEAP_COUNT];
    uint64_t granted, expired, writes, reads, moved_bytes, moving_time, evictions, evicted_bytes;
    /* Calls that the daemon may have counted as refused, without yet or ever saying so. */
    uint64_t unclear_refusals;
    /* Of the tenants' quota refusals, those that a device which failed in a restore has forgotten.
     */
    uint64_t forgotten_refusals;
};

extern struct model model;

#define EACH_LEASE(lease) \
    for (struct model_lease *lease = model.leases; lease < model.leases + LEASES; lease++)
#define EACH_MAPPING(mapping) \
    for (struct model_mapping *mapping = model.mappings; mapping < model.mappings + MAPPINGS; \
         mapping++)
#define EACH_BLOCK(name) \
    for (struct block **at_ = model.blocks, *name; \
         at_ < model.blocks + model.block_count && (name = *at_); at_++)

static inline uint32_t bit_of(const struct model_lease *lease)
{
    return UINT32_C(1) << (lease - model.leases);
}

static inline struct model_lease *root_of(struct model_lease *lease)
{
    return lease->parent ? lease->parent : lease;
}

/* Who calls, and the lease that it names. */
struct caller {
    size_t tenant;
    bool is_admin;
    uint64_t lease_id;
};

static inline struct scope scope_of(struct caller caller)
{
    return caller.is_admin ? ALL_TENANTS : tenant_scope(&model.tenants[caller.tenant].real);
}

void model_reset(void);
/* Ends what has run out, and everything if the device has failed. */
void model_advance(void);
/* Frees what nothing holds any more. */
void model_collect(void);
void model_lose_everything(void);
void model_end_lease(struct model_lease *lease);
void model_let_go(struct model_lease *lease, struct block *block);
void model_delete_name(struct model_name *name);
/* The caller fills in all but the contents. */
void model_add_block(struct block block, int value);

/* NULL unless it is live and the caller's to see. */
struct model_lease *model_lease_of(struct caller caller);
/* Why a caller cannot use its lease, or 0. */
uint64_t model_lease_refusal(struct caller caller);
/* The same for an allocation that the lease must hold. */
uint64_t model_block_refusal(struct caller caller, uint64_t id, struct block **out);
struct block *model_block(uint64_t id);

/* The lease and its children, as bits. */
uint32_t model_family(const struct model_lease *lease);
/* What any of those leases hold, each byte once. */
uint64_t model_held_bytes(uint32_t leases);
uint64_t model_drawing_bytes(const struct model_lease *lease);
uint64_t model_used_bytes(size_t tenant);
uint64_t model_wrapped_bytes(size_t tenant);
/* What ended reservations can still have drawn: all of each, at worst. */
uint64_t model_most_stranded(size_t tenant);
bool model_is_over_quota(size_t tenant, uint64_t more_bytes);
bool model_is_over_limit(struct model_lease *lease, uint64_t more_bytes);
bool model_name_is_held(const struct model_name *name);
bool model_name_can_be_evicted(const struct model_name *name);
/* What evicting would take off model_used_bytes. */
uint64_t model_evictable_bytes(size_t tenant);
/* It is sealed, opened or let go of. */
void model_use_name(struct model_name *name);

/* checks.c: the memory at an address must be as that part of the block. */
void check_contents(const struct block *block, uint64_t offset, uint64_t size, uint64_t address);
