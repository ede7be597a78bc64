/* Rebuilds a ledger from the journal that an earlier daemon has left.
 *
 * Each thing comes back through the functions that made it, so it gets a record in the new journal,
 * and the old one is only read. Memory that is not there any more takes its leases and names with
 * it, as losses. All free memory counts as dirty, and is cleared like that of any freed block. */
#pragma once

#include "server/core/ledger.h"
#include "server/journal/saved.h"

/* The caller's part: tenants and answers, which span all devices. */
struct tenant_hooks {
    void *state;
    /* Gives NULL for one that the config no longer has, unless it `is_needed`. */
    gpupool_error *(*find_tenant)(void *state, const char *name, bool is_needed,
                                  struct tenant **out);
    /* Gets each receipt, the newest first. */
    gpupool_error *(*remember)(void *state, const struct call_key *key, enum status status,
                               struct iovec answer);
};

/* The device's part. An `adopt` that gives NOT_FOUND has found the memory gone. */
struct memory_hooks {
    void *state;
    /* Sets the base and the key of a reservation's pool, from the key that it had. */
    gpupool_error *(*adopt_addresses)(void *state, struct lease_terms *terms);
    /* Both commit the plan, whatever the result. The first's has one step, which gives an extent.
     */
    gpupool_error *(*adopt_extent)(void *state, struct plan *plan, uint64_t key);
    gpupool_error *(*release_extents)(void *state, struct plan *plan);
    /* From its keys. */
    gpupool_error *(*adopt_dedicated)(void *state, struct dedicated *dedicated,
                                      uint64_t used_bytes);
    gpupool_error *(*adopt_connection)(void *state, uint64_t key);
};

/* What has been lost. */
struct losses {
    uint64_t lease_count, name_count;
};

/* The ledger must be new, with its shared pools' addresses, and with former_heap_bytes from the
 * journal. The error is INVALID_ARGUMENT if the journal is damaged or a budget is too small. After
 * any error the ledger is fit only for ledger_fail or ledger_destroy.
 *
 * *out_excess is an open plan, which releases what the device heap's shared pool has over a lowered
 * budget. The old journal's entries may lie on those extents, and a host's lose their bytes as they
 * go. So the caller runs it only once the new journal has taken the old one's place. */
gpupool_error *ledger_restore(struct ledger *ledger, const struct saved *saved,
                              struct tenant_hooks tenants, struct memory_hooks memory,
                              struct losses *out, struct plan *out_excess);
