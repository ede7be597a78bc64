/* What evicting would give back. */
#pragma once

#include "server/core/eviction.h"

/* Adds up a choice, or with NULL all unused evictables. It leaves out what lies in a live
 * reservation, which stays promised. False without host memory. */
bool eviction_gain_init(struct ledger *ledger, const struct choice *choice,
                        struct eviction_gain *out);
void eviction_gain_destroy(struct eviction_gain *gain);
/* The gain of all unused evictables. */
const struct eviction_gain *ledger_eviction_gain(struct ledger *ledger);
/* What evicting would take off its used_bytes. */
uint64_t account_evictable_bytes(struct ledger *ledger, const struct tenant_account *account);
/* What a shared pool would offer with it, and with the `returning` blocks too. */
struct offer eviction_gain_offer(const struct eviction_gain *gain, struct pool *pool,
                                 struct interval *returning, size_t returning_count);
/* What the pools of ended reservations would give back to the driver: of one account, or with NULL
 * of all. */
uint64_t eviction_gain_stranded_bytes(const struct eviction_gain *gain,
                                      const struct tenant_account *account);
