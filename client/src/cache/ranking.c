#include "client/src/cache/ranking.h"

#include <stdlib.h>
#include <string.h>

/* A device, as one member lists it. */
struct offer {
    const char *uuid;
    uint64_t weight;
    struct member *member;
};

/* Several members may offer a device: one daemon under two addresses, or two daemons on one GPU.
 * The first offer counts. Only among a daemon's own addresses may clients choose differently. */
static int compare_offers(const void *left, const void *right)
{
    const struct offer *a = left, *b = right;
    int order = strcmp(a->uuid, b->uuid);
    if (order == 0)
        order = compare_u64(b->weight, a->weight);
    if (order == 0)
        order = compare_u64(a->member->devices->instance_id, b->member->devices->instance_id);
    if (order == 0)
        order = compare_u64(a->member->server->serial, b->member->server->serial);
    return order;
}

/* With NULL for `offers` it only counts them. A server of 0.1.0 has no limit, and so no offer. */
static size_t list_offers(const struct member_list *members, struct offer *offers)
{
    size_t count = 0;
    struct member *member;
    LIST_FOREACH (member, members, in_survey) {
        for (size_t i = 0; member->devices && i < member->devices->n_devices; i++) {
            const PbDevice *device = member->devices->devices[i];
            if (!device->properties || !device->stats || device->stats->cache_limit_bytes == 0)
                continue;
            if (offers)
                offers[count] = (struct offer){device->properties->uuid,
                                               device->stats->cache_limit_bytes, member};
            count++;
        }
    }
    return count;
}

static size_t add_member(struct ranking *ranking, struct member *member)
{
    for (size_t i = 0; i < ranking->member_count; i++)
        if (ranking->members[i] == member)
            return i;
    member->ranking_count++;
    ranking->members[ranking->member_count] = member;
    return ranking->member_count++;
}

struct ranking *ranking_new(const struct member_list *members)
{
    size_t count = list_offers(members, NULL);
    struct offer *offers = calloc(count + 1, sizeof *offers);
    struct ranking *ranking =
        malloc(sizeof *ranking + count * (sizeof(struct candidate) + sizeof(struct member *)));
    if (!offers || !ranking) {
        free(offers);
        free(ranking);
        return NULL;
    }
    *ranking = (struct ranking){.reference_count = 1, .candidates = (void *)(ranking + 1)};
    ranking->members = (void *)&ranking->candidates[count];
    count = list_offers(members, offers);
    qsort(offers, count, sizeof *offers, compare_offers);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || strcmp(offers[i].uuid, offers[i - 1].uuid) != 0)
            ranking->candidates[ranking->candidate_count++] = candidate_of(
                offers[i].uuid, offers[i].weight, add_member(ranking, offers[i].member));
    rendezvous_sort(ranking->candidates, ranking->candidate_count);
    free(offers);
    return ranking;
}

void ranking_release(struct ranking *ranking)
{
    if (!ranking)
        return;
    SUBTRACT(ranking->reference_count, 1);
    if (ranking->reference_count > 0)
        return;
    for (size_t i = 0; i < ranking->member_count; i++)
        SUBTRACT(ranking->members[i]->ranking_count, 1);
    free(ranking);
}
