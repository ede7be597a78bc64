#include "server/core/shared_owners.h"

#include <stdlib.h>

#include "server/core/internal.h"
#include "server/core/records.h"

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
    *out = malloc(sizeof **out);
    if (*out)
        return NULL;
    SUBTRACT(tenant->holds, 1);
    return error_no_memory();
}

void hold_add(struct ledger *ledger, struct hold *hold, struct lease *lease,
              struct allocation *allocation)
{
    struct shared_owners *owners = allocation->shared_owners;
    INVARIANT(!lease->ended && lease->account == owners->account && !owners->is_orphaned);
    *hold =
        (struct hold){.allocation_id = allocation->id, .allocation = allocation, .lease = lease};
    lease_count_in(lease, allocation, LEDGER_ADD);
    RB_INSERT(holds_in_lease, &lease->holds, hold);
    RB_INSERT(holds_in_family, &head_of(lease)->family_holds, hold);
    LIST_INSERT_HEAD(&owners->holds, hold, in_owners);
    owners->hold_count++;
    record_hold(ledger, hold);
    if (owners->name) {
        owners->name->hold_count++;
        name_review(ledger, owners->name, false);
    }
}

static void hold_remove(struct ledger *ledger, struct hold *hold, bool was_used)
{
    struct allocation *allocation = hold->allocation;
    struct shared_owners *owners = allocation->shared_owners;
    RB_REMOVE(holds_in_lease, &hold->lease->holds, hold);
    RB_REMOVE(holds_in_family, &head_of(hold->lease)->family_holds, hold);
    LIST_REMOVE(hold, in_owners);
    SUBTRACT(owners->hold_count, 1);
    SUBTRACT(owners->account->tenant->holds, 1);
    lease_count_in(hold->lease, allocation, LEDGER_REMOVE);
    journal_erase(ledger->journal, &hold->record);
    free(hold);
    if (owners->name) {
        SUBTRACT(owners->name->hold_count, 1);
        name_review(ledger, owners->name, was_used);
    }
    shared_owners_review(ledger, allocation);
}

void hold_drop(struct ledger *ledger, struct hold *hold)
{
    hold_remove(ledger, hold, true);
}

gpupool_error *allocation_make_shared(struct ledger *ledger, struct allocation *allocation)
{
    INVARIANT(allocation_is_live(allocation));
    struct lease *lease = allocation->lease;
    if (allocation->shared_owners)
        return NULL;
    struct hold *hold = NULL;
    struct shared_owners *owners = calloc(1, sizeof *owners);
    if (!owners)
        return error_no_memory();
    gpupool_error *error = charge_hold(lease->account->tenant, &hold);
    if (error) {
        free(owners);
        return error;
    }
    RB_REMOVE(allocations_in_lease, &lease->allocations, allocation);
    lease_count_in(lease, allocation, LEDGER_REMOVE);
    owners->account = lease->account;
    allocation->shared_owners = owners;
    allocation->lease = NULL;
    record_allocation(ledger, allocation);
    hold_add(ledger, hold, lease, allocation);
    return NULL;
}

void shared_owners_review(struct ledger *ledger, struct allocation *allocation)
{
    struct shared_owners *owners = allocation->shared_owners;
    if (owners->hold_count || owners->name)
        return;
    uint64_t *orphaned_bytes = &heap_of(ledger, allocation)->orphaned_bytes;
    if (owners->is_orphaned)
        SUBTRACT(*orphaned_bytes, allocation->block.size);
    owners->is_orphaned = owners->mapping_count > 0;
    if (owners->is_orphaned) {
        *orphaned_bytes += allocation->block.size;
    } else {
        allocation_discharge(ledger, owners->account, allocation);
        allocation_retire(ledger, owners->account, allocation);
    }
}

gpupool_error *allocation_require_holdable(struct lease *lease, uint64_t id,
                                           struct allocation **out)
{
    struct allocation *found =
        RB_FIND(allocations_by_id, &lease->account->allocations, &(struct allocation){.id = id});
    struct scope scope = holder_scope(holder_of(lease, 0));
    if (!found || !allocation_is_live(found) ||
        !(allocation_is_in_scope(found, scope) || family_has_hold(head_of(lease), id)) ||
        (found->shared_owners && found->shared_owners->is_orphaned))
        return error_new(STATUS_NOT_FOUND,
                         "there is no allocation %" PRIu64 " on the lease's device", id);
    *out = found;
    return NULL;
}

static gpupool_error *hold_one(struct ledger *ledger, struct lease *lease,
                               struct allocation *allocation, struct hold **out)
{
    TRY(lease_check_hold(ledger, lease, allocation));
    TRY(allocation_make_shared(ledger, allocation));
    TRY(charge_hold(lease->account->tenant, out));
    hold_add(ledger, *out, lease, allocation);
    return NULL;
}

gpupool_error *lease_hold(struct ledger *ledger, struct lease *lease,
                          struct allocation *const *allocations, size_t count)
{
    INVARIANT(count <= MAX_BATCH_ITEMS);
    struct hold *added[MAX_BATCH_ITEMS];
    size_t added_count = 0;
    gpupool_error *error = NULL;
    for (size_t i = 0; i < count; i++) {
        if (allocation_find(lease, allocations[i]->id))
            continue;
        error = hold_one(ledger, lease, allocations[i], &added[added_count]);
        if (error)
            break;
        added_count++;
    }
    while (error && added_count)
        hold_remove(ledger, added[--added_count], false);
    return error;
}

gpupool_error *mapping_check(struct ledger *ledger, const struct alloc_range *range,
                             struct allocation **out)
{
    TRY(allocation_resolve(ledger, range, out));
    if (!(*out)->spec.is_mappable)
        return error_new(STATUS_NOT_MAPPABLE, "allocation %" PRIu64 " was not made mappable",
                         range->allocation_id);
    return NULL;
}

gpupool_error *mapping_add(struct ledger *ledger, const struct mapping *model, struct mapping **out)
{
    struct shared_owners *owners = model->allocation->shared_owners;
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return error_no_memory();
    if (!tenant_charge(&owners->account->tenant->mappings, 1, MAX_MAPPINGS)) {
        free(mapping);
        return error_new(STATUS_LIMIT_EXCEEDED, "there are %d mappings, the limit", MAX_MAPPINGS);
    }
    *mapping = *model;
    labels_retain(mapping->labels);
    LIST_INSERT_HEAD(&owners->mappings, mapping, in_owners);
    LIST_INSERT_HEAD(&ledger->mappings, mapping, in_ledger);
    usage_reports_note_mapping(ledger, mapping, LEDGER_ADD);
    owners->mapping_count++;
    if (owners->name)
        owners->name->mapping_count++;
    record_mapping(ledger, mapping);
    *out = mapping;
    return NULL;
}

gpupool_error *mapping_open(struct ledger *ledger, const struct alloc_range *range,
                            uint64_t job_lease_id, uint64_t connection_key, struct mapping **out)
{
    struct allocation *allocation = NULL;
    TRY(mapping_check(ledger, range, &allocation));
    const struct lease *lease = lease_find(ledger, range->scope, range->lease_id);
    struct mapping model = {.allocation = allocation,
                            .lease_id = lease->id,
                            .parent_lease_id = lease->parent ? lease->parent->id : 0,
                            .job_lease_id = job_lease_id,
                            .labels = lease->labels,
                            .connection_key = connection_key};
    return mapping_add(ledger, &model, out);
}

void mapping_note_answer(struct ledger *ledger, struct mapping *mapping)
{
    mapping->is_answered = true;
    record_mapping(ledger, mapping);
}

void mapping_close(struct ledger *ledger, struct mapping *mapping)
{
    struct allocation *allocation = mapping->allocation;
    LIST_REMOVE(mapping, in_owners);
    LIST_REMOVE(mapping, in_ledger);
    usage_reports_note_mapping(ledger, mapping, LEDGER_REMOVE);
    SUBTRACT(allocation->shared_owners->mapping_count, 1);
    SUBTRACT(allocation->shared_owners->account->tenant->mappings, 1);
    journal_erase(ledger->journal, &mapping->record);
    labels_drop(mapping->labels);
    free(mapping);
    if (allocation->shared_owners->name)
        name_note_unmapping(ledger, allocation->shared_owners->name);
    shared_owners_review(ledger, allocation);
}
