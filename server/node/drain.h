/* Draining. A node that drains takes no new memory and is not ready, and all else goes on working.
 */
#pragma once

#include "server/node/caller.h"

/* What holds a drain up. Evictable names never do. */
struct holdings {
    uint64_t lease_count, name_count;
};

static inline bool holdings_are_empty(struct holdings holdings)
{
    return holdings.lease_count == 0 && holdings.name_count == 0;
}

struct holdings node_count_holdings(struct node *node);

/* It drains from now to its end. */
void node_begin_drain(struct node *node);

/* An admin's drain, which lasts for `duration`. It sets is_drained if nothing is left, or if it is
 * forced. A vault that does not answer fails it, and ends the drain. */
gpupool_error *node_drain(const struct caller *caller, uint64_t duration, bool is_forced,
                          struct holdings *out_left);
