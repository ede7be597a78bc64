/* Allocations with more than one holder: holds, mappings and orphans. */
#include <stdlib.h>

#include "server/core/trees.h"

gpupool_error *holds_charge(struct tenant *tenant, uint64_t count)
{
    if (!tenant_charge(&tenant->holds, count, MAX_HOLDS))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the holds on shared allocations would pass the limit of %d", MAX_HOLDS);
    return NULL;
}

static gpupool_error *charge_hold(struct tenant *tenant, struct hold **out)
{
    TRY(holds_charge(tenant, 1));
    if ((*out = malloc(sizeof **out)))
        return NULL;
    tenant->holds -= 1;
    return error_no_memory();
}

void hold_add(struct books *books, struct hold *hold, struct lease *lease,
              struct allocation *allocation)
{
    struct sharing *sharing = allocation->sharing;
    *hold =
        (struct hold){.allocation_id = allocation->id, .allocation = allocation, .lease = lease};
    lease_count_in(lease, allocation, true);
    RB_INSERT(holds_in_lease, &lease->holds, hold);
    RB_INSERT(holds_in_family, &head_of(lease)->family_holds, hold);
    LIST_INSERT_HEAD(&sharing->holds, hold, in_sharing);
    sharing->hold_count++;
    if (sharing->name) {
        sharing->name->hold_count++;
        name_review(books, sharing->name, false);
    }
}

static void hold_remove(struct books *books, struct hold *hold, bool was_used)
{
    struct allocation *allocation = hold->allocation;
    struct sharing *sharing = allocation->sharing;
    RB_REMOVE(holds_in_lease, &hold->lease->holds, hold);
    RB_REMOVE(holds_in_family, &head_of(hold->lease)->family_holds, hold);
    LIST_REMOVE(hold, in_sharing);
    sharing->hold_count--;
    sharing->share->tenant->holds -= 1;
    lease_count_in(hold->lease, allocation, false);
    free(hold);
    if (sharing->name) {
        sharing->name->hold_count--;
        name_review(books, sharing->name, was_used);
    }
    sharing_review(books, allocation);
}

void hold_drop(struct books *books, struct hold *hold)
{
    hold_remove(books, hold, true);
}

gpupool_error *sharing_begin(struct books *books, struct allocation *allocation)
{
    struct lease *lease = allocation->lease;
    if (allocation->sharing)
        return NULL;
    struct hold *hold = NULL;
    struct sharing *sharing = calloc(1, sizeof *sharing);
    gpupool_error *error = sharing ? charge_hold(lease->share->tenant, &hold) : error_no_memory();
    if (error) {
        free(sharing);
        return error;
    }
    RB_REMOVE(allocations_in_lease, &lease->allocations, allocation);
    lease_count_in(lease, allocation, false);
    sharing->share = lease->share;
    allocation->sharing = sharing;
    allocation->lease = NULL;
    hold_add(books, hold, lease, allocation);
    return NULL;
}

void sharing_review(struct books *books, struct allocation *allocation)
{
    struct sharing *sharing = allocation->sharing;
    if (sharing->hold_count || sharing->name)
        return;
    uint64_t *orphaned_bytes = &heap_of(books, allocation)->orphaned_bytes;
    *orphaned_bytes -= sharing->is_orphaned ? allocation->block.size : 0;
    if ((sharing->is_orphaned = sharing->mapping_count > 0)) {
        *orphaned_bytes += allocation->block.size;
    } else {
        allocation_discharge(books, sharing->share, allocation);
        allocation_retire(books, sharing->share, allocation);
    }
}

gpupool_error *sharing_require(struct share *share, uint64_t id, struct allocation **out)
{
    struct allocation *found =
        RB_FIND(allocations_by_id, &share->allocations, &(struct allocation){.id = id});
    if (!found || !allocation_is_live(found) || (found->sharing && found->sharing->is_orphaned))
        return error_new(STATUS_NOT_FOUND,
                         "there is no allocation %" PRIu64 " on the lease's device", id);
    *out = found;
    return NULL;
}

static gpupool_error *hold_one(struct books *books, struct lease *lease,
                               struct allocation *allocation, struct hold **out)
{
    TRY(lease_check_hold(books, lease, allocation));
    TRY(sharing_begin(books, allocation));
    TRY(charge_hold(lease->share->tenant, out));
    hold_add(books, *out, lease, allocation);
    return NULL;
}

gpupool_error *lease_hold(struct books *books, struct lease *lease,
                          struct allocation *const *allocations, size_t count)
{
    struct hold *added[MAX_BATCH_ITEMS];
    size_t added_count = 0;
    gpupool_error *error = NULL;
    for (size_t i = 0; i < count && !error; i++)
        if (!allocation_find(lease, allocations[i]->id))
            added_count += !(error = hold_one(books, lease, allocations[i], &added[added_count]));
    while (error && added_count)
        hold_remove(books, added[--added_count], false);
    return error;
}

gpupool_error *mapping_check(struct books *books, const struct range *range,
                             struct allocation **out)
{
    TRY(allocation_resolve(books, range, out));
    if (!(*out)->spec.is_mappable)
        return error_new(STATUS_NOT_MAPPABLE, "allocation %" PRIu64 " was not made mappable",
                         range->allocation_id);
    return NULL;
}

gpupool_error *mapping_open(struct books *books, const struct range *range, struct mapping **out)
{
    struct allocation *allocation = NULL;
    TRY(mapping_check(books, range, &allocation));
    const struct lease *lease = lease_find(books, range->viewer, range->lease_id);
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return error_no_memory();
    if (!tenant_charge(&lease->share->tenant->mappings, 1, MAX_MAPPINGS)) {
        free(mapping);
        return error_new(STATUS_LIMIT_EXCEEDED, "there are %d mappings, the limit", MAX_MAPPINGS);
    }
    *mapping = (struct mapping){.allocation = allocation,
                                .lease_id = lease->id,
                                .parent_lease_id = lease->parent ? lease->parent->id : 0,
                                .labels = labels_share(lease->labels)};
    LIST_INSERT_HEAD(&allocation->sharing->mappings, mapping, in_sharing);
    LIST_INSERT_HEAD(&books->mappings, mapping, in_books);
    allocation->sharing->mapping_count++;
    *out = mapping;
    return NULL;
}

void mapping_close(struct books *books, struct mapping *mapping)
{
    struct allocation *allocation = mapping->allocation;
    LIST_REMOVE(mapping, in_sharing);
    LIST_REMOVE(mapping, in_books);
    allocation->sharing->mapping_count--;
    allocation->sharing->share->tenant->mappings -= 1;
    labels_drop(mapping->labels);
    free(mapping);
    sharing_review(books, allocation);
}
