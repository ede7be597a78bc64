/* An allocation from its commit to its end, and how to find one. model.h draws its states. */
#pragma once

#include "server/core/model.h"

/* What it takes, or would, of its heap. */
uint64_t spec_active_bytes(const struct allocation_spec *spec, uint64_t granule_bytes);
/* One that is not placed, with a copy of the spec's texts. NULL without host memory. */
struct allocation *allocation_new(const struct allocation_spec *spec);

/* Adds one to the totals of its heap, its reservation and its account. */
void allocation_count_in(struct ledger *ledger, struct tenant_account *account,
                         const struct allocation *allocation);

/* Gives a placed allocation its id, and counts it everywhere but in a lease. */
void allocation_admit(struct ledger *ledger, struct tenant_account *account,
                      struct allocation *allocation);
/* Counts it as freed, once no lease counts it. */
void allocation_discharge(struct ledger *ledger, struct tenant_account *account,
                          struct allocation *allocation);
/* Takes it out of the trees and sends its memory on the way back. */
void allocation_retire(struct ledger *ledger, struct tenant_account *account,
                       struct allocation *allocation);
/* Takes a hole out of a pool, as a block that nothing owns or counts. */
gpupool_error *allocation_of_hole(struct pool *pool, struct interval hole, struct allocation **out);
/* The last step of retiring, which is all that such a block needs. */
void allocation_send_back(struct ledger *ledger, struct allocation *allocation);

/* Gives back what a batch has placed for it, and leaves the struct. */
void allocation_unplace(struct ledger *ledger, struct allocation *item);
/* Ends the oldest retired allocation after its clear, or sets it aside if that failed. */
void allocation_finish_clear(struct ledger *ledger, bool is_clean);
/* Retires again all that were set aside. */
void allocation_retry_clears(struct ledger *ledger);
/* Notes the call for which the lease holds these. */
void allocation_note_origin(struct ledger *ledger, struct lease *lease,
                            struct allocation *const *allocations, size_t count,
                            struct origin origin);
/* Whether that call allocated it, or had the lease hold it. */
bool allocation_has_origin(struct lease *lease, const struct allocation *allocation,
                           struct origin origin);
/* The lease lets go of it, if it holds it. */
void allocation_let_go(struct ledger *ledger, struct lease *lease, uint64_t id);

/* One that the lease holds. */
struct allocation *allocation_find(struct lease *lease, uint64_t id);
/* The next in id order: in one lease; on the whole device, where it may be no longer live. */
struct allocation *allocation_after_in(struct lease *lease, uint64_t id);
struct allocation *allocation_after(struct ledger *ledger, struct scope scope, uint64_t id);
/* The first that starts at or after an offset of the heap's layout. It may be no longer live. */
struct allocation *allocation_from(struct heap *heap, uint64_t offset);

static inline bool allocation_is_live(const struct allocation *allocation)
{
    return allocation->shared_owners || !allocation->lease->ended;
}

static inline struct tenant_account *allocation_account(const struct allocation *allocation)
{
    if (allocation->shared_owners)
        return allocation->shared_owners->account;
    return allocation->lease->account;
}

/* A guest finds what drew on its own reservation, and what its tenant's names have. */
static inline bool allocation_is_in_scope(const struct allocation *allocation, struct scope scope)
{
    const struct tenant *tenant = allocation_account(allocation)->tenant;
    if (allocation->shared_owners && allocation->shared_owners->name)
        return scope_includes(scope, tenant);
    return scope_reaches(scope, tenant,
                         allocation->reservation ? allocation->reservation->guest_id : 0);
}

/* In its heap's layout. */
static inline uint64_t allocation_offset(const struct allocation *allocation)
{
    if (allocation->reservation && !allocation->dedicated)
        return allocation->reservation->offsets->start + allocation->block.start;
    return allocation->block.start;
}

/* The backend's. */
uint64_t allocation_address(struct ledger *ledger, const struct allocation *allocation);

/* What a call names of an allocation. A target is to be written. */
struct alloc_range {
    uint64_t lease_id, allocation_id, offset, size_bytes;
    struct scope scope;
    bool is_target;
};

/* The allocation that holds the range, if the lease holds it, the range lies within it, and it may
 * be written where it is a target. */
gpupool_error *allocation_resolve(struct ledger *ledger, const struct alloc_range *range,
                                  struct allocation **out);

/* A pin keeps the allocation's memory from being used again while a piece of a transfer touches
 * it, even if it is freed meanwhile. */
void allocation_pin(struct allocation *allocation, const struct alloc_range *range);
void allocation_unpin(struct allocation *allocation, const struct alloc_range *range);
