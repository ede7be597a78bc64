/* Allocations that more than one thing may keep alive: holds, mappings and orphans. */
#pragma once

#include "server/core/allocation.h"

/* Makes a plain allocation shared. */
gpupool_error *allocation_make_shared(struct ledger *ledger, struct allocation *allocation);
/* After it has lost a holder: it may now be orphaned, or freed. */
void shared_owners_review(struct ledger *ledger, struct allocation *allocation);
/* Adds to the tenant's count of holds, unless that would pass the limit. */
gpupool_error *holds_charge(struct tenant *tenant, uint64_t count);
/* Fills in and links a hold from malloc, which the tenant's count must include already. */
void hold_add(struct ledger *ledger, struct hold *hold, struct lease *lease,
              struct allocation *allocation);
void hold_drop(struct ledger *ledger, struct hold *hold);
/* An allocation that a lease of this account could hold. */
gpupool_error *allocation_require_holdable(struct lease *lease, uint64_t id,
                                           struct allocation **out);
/* All or none. */
gpupool_error *lease_hold(struct ledger *ledger, struct lease *lease,
                          struct allocation *const *allocations, size_t count);

/* The mappable allocation that the lease holds. */
gpupool_error *mapping_check(struct ledger *ledger, const struct alloc_range *range,
                             struct allocation **out);
/* A mapping keeps its allocation's memory until it is closed, whatever else happens. */
gpupool_error *mapping_open(struct ledger *ledger, const struct alloc_range *range,
                            uint64_t job_lease_id, uint64_t connection_key, struct mapping **out);
/* The same without any check of a lease. It copies the model. */
gpupool_error *mapping_add(struct ledger *ledger, const struct mapping *model,
                           struct mapping **out);
void mapping_note_answer(struct ledger *ledger, struct mapping *mapping);
void mapping_close(struct ledger *ledger, struct mapping *mapping);
