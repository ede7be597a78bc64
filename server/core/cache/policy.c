#include "server/core/cache/policy.h"

#include <stdlib.h>
#include <string.h>

#include "common/invariant.h"

/* Conversations come back after minutes, so probation has far more than the usual tenth. */
enum { PROBATION_FIFTHS = 3 };
/* One choice passes over at most so many used entries, so that it cannot hold the lock for long. */
enum { MOST_SPARED = 1024 };
enum { GHOSTS_FOR_EACH_ENTRY = 2, GHOSTS_IN_A_BUCKET = 64 };

void policy_init(struct policy *policy)
{
    *policy = (struct policy){0};
    TAILQ_INIT(&policy->probation);
    TAILQ_INIT(&policy->main);
}

void policy_destroy(struct policy *policy)
{
    INVARIANT(policy->count == 0);
    free(policy->ghosts);
    policy_init(policy);
}

/* ---- Ghosts. Each bucket keeps its newest, so all last about as long. That matters, since a
 * prompt's blocks are of no use after the first that is missing. ---- */

static uint32_t ghost_of(uint64_t hash)
{
    return (uint32_t)(hash >> 32) | 1;
}

static uint32_t *bucket_of(const struct policy *policy, uint64_t hash)
{
    return &policy->ghosts[(hash * GHOSTS_IN_A_BUCKET) & (policy->ghost_count - 1)];
}

static bool has_ghost(const struct policy *policy, uint64_t hash)
{
    if (policy->ghost_count == 0)
        return false;
    const uint32_t *bucket = bucket_of(policy, hash);
    for (size_t i = 0; i < GHOSTS_IN_A_BUCKET; i++)
        if (bucket[i] == ghost_of(hash))
            return true;
    return false;
}

/* A table of another size starts empty. Without memory for it, the old one stays. */
static void fit_ghosts(struct policy *policy)
{
    size_t wanted = GHOSTS_IN_A_BUCKET;
    while (wanted < GHOSTS_FOR_EACH_ENTRY * policy->count)
        wanted *= 2;
    if (policy->ghost_count >= wanted / 2 && policy->ghost_count <= 4 * wanted)
        return;
    uint32_t *ghosts = calloc(wanted, sizeof *ghosts);
    if (!ghosts)
        return;
    free(policy->ghosts);
    policy->ghosts = ghosts;
    policy->ghost_count = wanted;
}

static void leave_ghost(struct policy *policy, uint64_t hash)
{
    fit_ghosts(policy);
    if (policy->ghost_count == 0)
        return;
    uint32_t *bucket = bucket_of(policy, hash);
    memmove(bucket + 1, bucket, (GHOSTS_IN_A_BUCKET - 1) * sizeof *bucket);
    bucket[0] = ghost_of(hash);
}

/* ---- Queues ---- */

static void enqueue(struct policy *policy, struct cache_entry *entry, enum entry_state state)
{
    entry->state = (uint8_t)state;
    policy->count++;
    if (state == ENTRY_IN_MAIN) {
        TAILQ_INSERT_TAIL(&policy->main, entry, in_queue);
        policy->main_bytes += entry->size_bytes;
    } else {
        TAILQ_INSERT_TAIL(&policy->probation, entry, in_queue);
        policy->probation_bytes += entry->size_bytes;
    }
}

void policy_add(struct policy *policy, struct cache_entry *entry)
{
    enqueue(policy, entry, has_ghost(policy, entry->hash) ? ENTRY_IN_MAIN : ENTRY_IN_PROBATION);
}

void policy_remove(struct policy *policy, struct cache_entry *entry)
{
    SUBTRACT(policy->count, 1);
    if (entry->state == ENTRY_IN_MAIN) {
        TAILQ_REMOVE(&policy->main, entry, in_queue);
        SUBTRACT(policy->main_bytes, entry->size_bytes);
    } else {
        TAILQ_REMOVE(&policy->probation, entry, in_queue);
        SUBTRACT(policy->probation_bytes, entry->size_bytes);
    }
}

static struct cache_entry *next_in_line(const struct policy *policy)
{
    uint64_t total_bytes = policy->probation_bytes + policy->main_bytes;
    if (5 * policy->probation_bytes >= PROBATION_FIFTHS * total_bytes)
        return TAILQ_FIRST(&policy->probation);
    return TAILQ_FIRST(&policy->main);
}

struct cache_entry *policy_choose(struct policy *policy)
{
    struct cache_entry *entry = next_in_line(policy);
    for (int spared = 0; entry && entry->use_count && spared < MOST_SPARED; spared++) {
        entry->use_count = entry->state == ENTRY_IN_MAIN ? entry->use_count - 1 : 0;
        policy_remove(policy, entry);
        enqueue(policy, entry, ENTRY_IN_MAIN);
        entry = next_in_line(policy);
    }
    if (entry && entry->state == ENTRY_IN_PROBATION)
        leave_ghost(policy, entry->hash);
    return entry;
}
