/* The ledger of one device: its heaps, its leases, their allocations and the counters. This is the
 * header for the layers above, and it includes the rest. Read model.h first.
 *
 * Nothing here blocks, calls a backend or reads a clock. The caller holds the device's lock, gives
 * the time through ledger_advance, and carries out plans, clears and releases. */
#pragma once

#include "server/core/alloc_batch.h"
#include "server/core/allocation.h"
#include "server/core/cache/entries.h"
#include "server/core/cache/namespaces.h"
#include "server/core/cache/pages.h"
#include "server/core/cache/policy.h"
#include "server/core/cache/room.h"
#include "server/core/cache/table.h"
#include "server/core/cache/yield.h"
#include "server/core/capacity.h"
#include "server/core/check.h"
#include "server/core/dedicated.h"
#include "server/core/events.h"
#include "server/core/lease.h"
#include "server/core/names.h"
#include "server/core/receipts.h"
#include "server/core/records.h"
#include "server/core/reservation.h"
#include "server/core/shared_owners.h"
#include "server/core/tenant_account.h"
#include "server/core/unheld_names.h"
#include "server/core/usage_reports.h"

gpupool_error *ledger_init(struct ledger *ledger, const struct ledger_config *config);
/* Ends every lease, deletes every name and empties the cache. */
void ledger_clear(struct ledger *ledger);
/* No mapping may be open. */
void ledger_destroy(struct ledger *ledger);
/* Moves to a reading of the lease clock, and ends the leases and names that have run out. */
void ledger_advance(struct ledger *ledger, uint64_t now, uint64_t wall_now);
/* Moves to a reading of the lease clock, and gives every lease its whole TTL from there. */
void ledger_renew_all(struct ledger *ledger, uint64_t now);

/* Makes the device unavailable for good, and ends its leases and names. */
void ledger_fail(struct ledger *ledger, const char *reason);
gpupool_error *ledger_require_working(const struct ledger *ledger);
gpupool_error *ledger_require_heap(const struct ledger *ledger, enum heap_kind heap);
void ledger_commit_plan(struct ledger *ledger, struct plan *plan);
/* The first extent of any pool that starts at or after an offset of the heap's layout. */
struct interval ledger_extent_from(struct ledger *ledger, enum heap_kind heap, uint64_t offset);

/* The budget that a heap's addresses are made for. */
static inline uint64_t ledger_layout_bytes(const struct ledger_config *config, enum heap_kind heap)
{
    return max_u64(config->heap_bytes[heap], config->former_heap_bytes[heap]);
}

static inline uint64_t heap_reserved_bytes(const struct heap *heap)
{
    return heap->pool.reserved_bytes + heap->outer_reserved_bytes;
}
