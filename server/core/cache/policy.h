/* The order of eviction, which is S3-FIFO's (Yang and others, SOSP 2023).
 *
 * A new entry waits in the probation queue. If it is used there it moves to the main queue, and
 * otherwise it is evicted and leaves a ghost: a few bits of its hash. A key that has a ghost goes
 * straight to the main queue, where each use earns an entry one more round. So the many prompts
 * that never come again do not push out those that do, and a hit only raises a count. */
#pragma once

#include "server/core/cache/model.h"

void policy_init(struct policy *policy);
void policy_destroy(struct policy *policy);

/* It sets the entry's state. */
void policy_add(struct policy *policy, struct cache_entry *entry);
void policy_remove(struct policy *policy, struct cache_entry *entry);

static inline void policy_note_use(struct cache_entry *entry)
{
    enum { MOST_ROUNDS = 3 };
    if (entry->use_count < MOST_ROUNDS)
        entry->use_count++;
}

/* The entry to evict now, or NULL if there is none. */
struct cache_entry *policy_choose(struct policy *policy);
