#include "client/dra/audit.h"

#include "client/cli/support/or_exit.h"
#include "client/dra/claim_files.h"
#include "client/dra/counters.h"

struct listing {
    struct node *node;
    const struct device *device;
    uint64_t *strays;
    size_t stray_count, stray_capacity;
};

static int note_lease(const gpupool_lease_info *lease, void *state)
{
    struct listing *listing = state;
    const char *uid = node_claim_of_lease(listing->node, lease);
    if (!uid)
        return 0;
    struct claim *claim = node_find_claim(listing->node, uid);
    struct share *share = claim ? claim_share(claim, listing->device->properties.uuid) : NULL;
    if (share) {
        if (gpupool_lease_id(share->lease) == lease->id)
            share->is_listed = true;
        return 0;
    }
    /* A claim whose state this release cannot read may well be in use. */
    if (!claim && claim_files_are_stored(listing->node->options, uid))
        return 0;
    listing->strays = array_grow(listing->strays, sizeof *listing->strays, listing->stray_count,
                                 &listing->stray_capacity);
    listing->strays[listing->stray_count++] = lease->id;
    return 0;
}

static gpupool_error *end_stray(const struct listing *listing, uint64_t id)
{
    gpupool_error *error =
        gpupool_lease_revoke(listing->node->client, listing->device->ordinal, id, NULL, NULL);
    if (error && !error_is(error, STATUS_LEASE_LOST) && !error_is(error, STATUS_NOT_FOUND))
        return error;
    error_free(error);
    dra_counters.freed_leases_total++;
    log_info("ended lease %" PRIu64 ", which belongs to no prepared claim", id);
    return NULL;
}

static gpupool_error *audit_device(struct node *node, const struct device *device)
{
    struct listing listing = {.node = node, .device = device};
    gpupool_error *error = gpupool_list_leases(node->client, device->ordinal, note_lease, &listing);
    for (size_t i = 0; !error && i < listing.stray_count; i++)
        error = end_stray(&listing, listing.strays[i]);
    free(listing.strays);
    return error;
}

static size_t count_held(const struct claim *claim)
{
    size_t count = 0;
    for (size_t i = 0; i < claim->share_count; i++)
        if (claim->shares[i].lease)
            count++;
    return count;
}

static gpupool_error *forget_lost_leases(struct claim *claim)
{
    for (size_t i = 0; i < claim->share_count; i++) {
        struct share *share = &claim->shares[i];
        if (share->lease && !share->is_listed) {
            TRY(gpupool_lease_detach(share->lease));
            share->lease = NULL;
        }
    }
    return NULL;
}

static gpupool_error *restore(struct node *node, struct claim *claim)
{
    size_t held_before = count_held(claim);
    gpupool_error *error = node_hold_claim(node, claim);
    dra_counters.restored_leases_total += count_held(claim) - held_before;
    if (error_is_transport(error))
        return error;
    if (error && !claim->is_unrestored)
        log_error("cannot restore the claim %s/%s yet: %s", claim->id.name_space, claim->id.name,
                  error->message);
    claim->is_unrestored = error != NULL;
    error_free(error);
    return NULL;
}

gpupool_error *audit_claims(struct node *node)
{
    INVARIANT(holds_mutex(&node->lock));
    for (struct claim *claim = node->claims; claim; claim = claim->next)
        for (size_t i = 0; i < claim->share_count; i++)
            claim->shares[i].is_listed = false;
    /* Strays go first, since they may have the room that a claim needs. */
    for (size_t i = 0; i < node->devices.count; i++)
        TRY(audit_device(node, &node->devices.items[i]));
    uint64_t unrestored = 0;
    for (struct claim *claim = node->claims; claim; claim = claim->next) {
        TRY(forget_lost_leases(claim));
        TRY(restore(node, claim));
        if (claim->is_unrestored)
            unrestored++;
    }
    dra_counters.unrestored_claims = unrestored;
    return NULL;
}
