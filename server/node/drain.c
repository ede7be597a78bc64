#include "server/node/drain.h"

#include "common/service/log.h"
#include "common/units.h"
#include "server/base/clock.h"
#include "server/node/node.h"

#define MAX_DRAIN_TIME (24 * HOUR)

struct holdings node_count_holdings(struct node *node)
{
    struct holdings total = {0};
    for (size_t i = 0; i < node->device_count; i++) {
        const struct ledger *ledger = device_enter(node->devices[i]);
        total.lease_count += ledger->activity.live_leases;
        total.name_count += ledger->name_count - ledger->evictable_name_count;
        device_leave(node->devices[i]);
    }
    return total;
}

void node_begin_drain(struct node *node)
{
    node->is_draining_for_good = true;
}

static void log_drain(const struct caller *caller, const char *event, struct holdings left)
{
    const struct log_field fields[] = {
        {"tenant", caller->tenant->name, 0},
        {"leases", NULL, left.lease_count},
        {"names", NULL, left.name_count},
    };
    log_event(event, fields, COUNT_OF(fields));
}

static gpupool_error *discard_state(const struct caller *caller, struct holdings left)
{
    struct node *node = caller->node;
    /* The order to empty it cannot be taken back, so only a vault that listens gets one. */
    if (node->deposits && deposits_vault_is_silent(node->deposits))
        return error_new(STATUS_WRONG_STATE,
                         "the vault does not answer, and would keep the memory; let it run again "
                         "or kill it, and then repeat the drain");
    node_begin_drain(node);
    /* Before the answer, or a crash would bring back what the admin is told has gone. */
    bool is_emptied = !node->deposits || deposits_discard(node->deposits);
    node->is_drained = true;
    log_drain(caller, "drained", left);
    if (!is_emptied)
        return error_new(STATUS_WRONG_STATE, "the daemon stops, but its vault has not confirmed "
                                             "that it is empty; kill the vault to free the memory");
    return NULL;
}

gpupool_error *node_drain(const struct caller *caller, uint64_t duration, bool is_forced,
                          struct holdings *out_left)
{
    struct node *node = caller->node;
    INVARIANT(caller->role == ROLE_ADMIN);
    if (duration > MAX_DRAIN_TIME)
        return error_new(STATUS_INVALID_ARGUMENT, "the duration must be from 0 to %s",
                         format_duration(MAX_DRAIN_TIME).text);
    bool was_draining = node_is_draining(node);
    /* It drains while it counts, so no lease that is granted meanwhile can take memory. */
    node->drains_until = UINT64_MAX;
    *out_left = node_count_holdings(node);
    gpupool_error *error = NULL;
    if (is_forced || holdings_are_empty(*out_left))
        error = discard_state(caller, *out_left);
    else if (duration && !was_draining)
        log_drain(caller, "drain_begun", *out_left);
    node->drains_until = duration && !error ? lease_clock_now() + duration : 0;
    return error;
}
