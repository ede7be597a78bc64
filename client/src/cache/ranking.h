/* Which server each key goes to. The client's lock guards all of this, but a ranking never changes,
 * so whoever holds one reads it without. */
#pragma once

#include "client/src/calls/transport/pending.h"
#include "common/rendezvous.h"

/* What the cache knows of one server. */
struct member {
    struct server *server;
    size_t ranking_count; /* The rankings that point to it. */

    PbListDevicesResponse *devices; /* Its latest answer, or NULL while it is down. */
    gpupool_error *refusal;         /* Why it will not serve this client, or NULL. */

    /* The rest is survey.c's. */
    struct pending_call probe; /* Only the survey's thread uses it, and without the lock. */
    uint64_t probed_at, due_at;
    unsigned failure_count; /* Of the latest probes in a row. */
    bool has_failed_tls;    /* The latest did that. */
    bool is_known;          /* A probe has told whether it is up. */
    uint64_t rejoined_at, rest, rests_until;
    LIST_ENTRY(member) in_survey;
};

LIST_HEAD(member_list, member);

/* The devices that take keys. A candidate's index is that of its member. */
struct ranking {
    size_t reference_count;
    struct candidate *candidates;
    size_t candidate_count;
    struct member **members;
    size_t member_count;
};

/* Of the members that are up. It has one reference, or is NULL without memory. */
struct ranking *ranking_new(const struct member_list *members);
/* Takes NULL. */
void ranking_release(struct ranking *ranking);

/* The index of the key's member. There must be at least one. */
static inline size_t ranking_place(const struct ranking *ranking, uint64_t namespace_seed,
                                   const gpupool_cache_item *item)
{
    if (ranking->member_count == 1)
        return 0;
    return rendezvous_choose(ranking->candidates, ranking->candidate_count,
                             cache_key_hash(namespace_seed, item->key, item->key_size));
}
