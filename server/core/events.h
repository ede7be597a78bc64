/* The history of refusals, lost leases, evictions and overruns, and who holds the most. */
#pragma once

#include "server/core/lease.h"

/* Adds an event, with the heap's biggest holders, to the history of the subject's tenant, which
 * must have an account. It passes the error on. The subject is the lease concerned, if any. */
gpupool_error *event_record(struct ledger *ledger, enum event_kind kind,
                            struct holder_summary subject, enum heap_kind heap,
                            gpupool_error *error);
/* Records a refusal for lack of memory, with the unheld names added to the message: the tenant's in
 * the event, and those that the scope includes in the result. It takes the error. */
gpupool_error *event_record_shortage(struct ledger *ledger, struct scope scope,
                                     struct holder_summary subject, enum heap_kind heap,
                                     gpupool_error *error);
/* It takes the error. */
void event_record_eviction(struct ledger *ledger, const struct name *name, gpupool_error *why);
/* The next one that is still remembered, or NULL. */
const struct event *event_after(const struct ledger *ledger, struct scope scope, uint64_t id);
void events_clear(struct tenant_account *account);
/* Puts a holder into its place in a sorted list, unless that is full of bigger ones. */
bool holders_rank(struct holder_summary *list, size_t *count, size_t most,
                  struct holder_summary holder);
/* Up to `most` leases, the largest first, whose labels are only lent. Returns how many. */
size_t ledger_biggest_holders(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                              struct holder_summary *out, size_t most);
enum { DESCRIBED_HOLDERS_BYTES = 768 };
/* "; lease 7 (job=x) holds 3GiB, ...", or nothing. */
void ledger_describe_holders(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                             char *out, size_t size);

static inline struct holder_summary holder_of(const struct lease *lease, uint64_t bytes)
{
    return (struct holder_summary){lease->id, bytes, lease->labels, lease->account->tenant,
                                   lease_guest_id(lease)};
}

/* What may be said to it, and in its events. */
static inline struct scope holder_scope(struct holder_summary holder)
{
    return (struct scope){holder.tenant, holder.guest_id};
}

static inline bool holder_is_in_scope(struct holder_summary holder, struct scope scope)
{
    return scope_reaches(scope, holder.tenant, holder.guest_id);
}
