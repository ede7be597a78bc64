/* How much can be had of a device, and its counters. Only the counters take evictable memory for
 * room. */
#pragma once

#include "server/core/model.h"

/* Only between plans, so that the sample and the pools agree. */
void ledger_set_driver_free(struct ledger *ledger, uint64_t free_bytes);
/* Before an external reservation begins. Growth that the others do not explain would otherwise
 * count as drawn from the new one. */
void ledger_forget_excess_growth(struct ledger *ledger);
/* What a heap's shared pool, or dedicated memory outside any reservation, may ask of the driver. */
uint64_t ledger_room(const struct ledger *ledger, enum heap_kind heap);
/* The same under a reservation. */
uint64_t ledger_room_under(const struct ledger *ledger, const struct reservation *reservation);
/* Whether its job may have taken more through CUDA than the daemon has left free for it. */
bool ledger_is_overdrawn(const struct ledger *ledger, const struct reservation *reservation);
/* What a heap could give in all, in however many blocks. */
uint64_t ledger_available(const struct ledger *ledger, enum heap_kind heap);
/* What it could give in whole granules. */
uint64_t ledger_whole_bytes(struct ledger *ledger, enum heap_kind heap);
/* The same without the memory that is on its way back. */
uint64_t ledger_ready_whole_bytes(struct ledger *ledger, enum heap_kind heap);
/* What has to go back to the driver for the room to be `bytes`, and for every reservation to be
 * kept. While the cache has entries, the headroom has to be kept as well. */
uint64_t ledger_lacking_bytes(const struct ledger *ledger, enum heap_kind heap, uint64_t bytes);
/* As much of that, on the device heap, as the pool's free extents cannot give. */
uint64_t ledger_cache_to_yield(struct ledger *ledger, uint64_t bytes);
/* Plans to release free extents for it. */
gpupool_error *ledger_plan_room(struct ledger *ledger, enum heap_kind heap, uint64_t bytes,
                                struct plan *out);
void ledger_read_counters(struct ledger *ledger, struct counters *out);
void ledger_reset_peaks(struct ledger *ledger);
