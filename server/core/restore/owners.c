#include "server/core/restore/owners.h"

#include <stdlib.h>

#include "server/core/trees.h"

/* NULL if it is lost. */
static struct allocation *find_shared(struct tenant_account *account, uint64_t id)
{
    struct allocation *found =
        RB_FIND(allocations_by_id, &account->allocations, &(struct allocation){.id = id});
    return found && found->shared_owners ? found : NULL;
}

static gpupool_error *restore_hold(struct restore *restore, const struct stored_hold *stored)
{
    struct lease *lease = lease_find(restore->ledger, ALL_TENANTS, stored->lease_id);
    if (!lease || allocation_find(lease, stored->allocation_id))
        return saved_damage("a hold has no lease of its own");
    struct allocation *allocation = find_shared(lease->account, stored->allocation_id);
    if (!allocation) {
        lease->has_lost_memory = true;
        return NULL;
    }
    struct hold *hold = malloc(sizeof *hold);
    if (!hold)
        return error_no_memory();
    lease->account->tenant->holds++;
    hold_add(restore->ledger, hold, lease, allocation);
    allocation_note_origin(restore->ledger, lease, &allocation, 1,
                           (struct origin){stored->session_id, stored->epoch});
    return NULL;
}

/* Without its connection nobody could tell when it ends. Its process keeps the memory, which then
 * counts as any other process's. */
static gpupool_error *restore_mapping(struct restore *restore, struct saved_record record)
{
    const struct stored_mapping *stored = record.bytes;
    struct record_tail tail = record_tail_of(record, sizeof *stored);
    struct tenant_account *account = NULL;
    TRY(restore_account(restore, stored->account, true, &account));
    struct mapping model = {.allocation = find_shared(account, stored->allocation_id),
                            .lease_id = stored->lease_id,
                            .parent_lease_id = stored->parent_lease_id,
                            .job_lease_id = stored->job_lease_id,
                            .connection_key = stored->connection_key,
                            .is_answered = stored->is_answered};
    if (!model.allocation)
        return NULL;
    if (!model.allocation->spec.is_mappable)
        return saved_damage("a mapping is of memory that cannot be mapped");
    TRY(restore_labels(&tail, &model.labels));
    gpupool_error *error =
        restore->memory.adopt_connection(restore->memory.state, model.connection_key);
    if (!error)
        error = mapping_add(restore->ledger, &model, &(struct mapping *){NULL});
    labels_drop(model.labels);
    if (!error_is(error, STATUS_NOT_FOUND))
        return error;
    error_free(error);
    return NULL;
}

/* ---- Names ---- */

static gpupool_error *find_in_account(struct ledger *ledger, const struct name *name, uint64_t id,
                                      struct allocation **out)
{
    (void)ledger;
    *out = find_shared(name->account, id);
    if (!*out)
        return error_new(STATUS_NOT_FOUND, "its memory is gone");
    return NULL;
}

/* Gives it without its contents. */
static gpupool_error *add_name(struct restore *restore, struct saved_record record,
                               struct name_contents *out_contents, struct name **out)
{
    const struct stored_name *stored = record.bytes;
    struct record_tail tail = record_tail_of(record, sizeof *stored);
    struct name model = {
        .id = stored->id, .writer_id = stored->writer_id, .created_at = stored->created_at};
    *out_contents = (struct name_contents){.count = stored->count,
                                           .metadata_bytes = stored->metadata_bytes,
                                           .linger = stored->linger,
                                           .is_kept = stored->is_kept,
                                           .is_evictable = stored->is_evictable};
    out_contents->allocation_ids = record_take_bytes(&tail, stored->count * sizeof(uint64_t));
    out_contents->metadata = record_take_bytes(&tail, stored->metadata_bytes);
    model.text = record_take_text(&tail, MAX_NAME_BYTES);

    TRY(restore_account(restore, stored->account, true, &model.account));
    if (!stored->is_sealed)
        model.writer =
            lease_find(restore->ledger, tenant_scope(model.account->tenant), stored->writer_id);
    if (!restore_is_own_id(restore, stored->id) || stored->count > MAX_BATCH_ITEMS ||
        stored->metadata_bytes > MAX_METADATA_BYTES || (!stored->is_sealed && !model.writer) ||
        RB_FIND(names_by_id, &model.account->names, &model) || name_find(model.account, model.text))
        return saved_damage("a name is impossible");
    TRY(restore_labels(&tail, &model.labels));
    gpupool_error *error = name_add(restore->ledger, &model, out);
    labels_drop(model.labels);
    return error;
}

static gpupool_error *restore_sealed_name(struct restore *restore,
                                          const struct stored_name_use *use,
                                          const gpupool_error *why)
{
    struct ledger *ledger = restore->ledger;
    const struct reference *reference = restore_find(restore, RECORD_NAME, use->name);
    if (!reference || !((const struct stored_name *)reference->record.bytes)->is_sealed)
        return saved_damage("a name's use has no name");
    struct name_contents contents;
    struct name *name = NULL;
    TRY(add_name(restore, reference->record, &contents, &name));
    gpupool_error *error = name_fill(ledger, name, &contents, find_in_account);
    if (error_is(error, STATUS_NOT_FOUND)) {
        if (ledger->config.on_name_loss)
            ledger->config.on_name_loss(&ledger->config, name->account->tenant, name->text, why);
        name_delete(ledger, name);
        restore->losses.name_count++;
        error_free(error);
        return NULL;
    }
    if (error_is(error, STATUS_OUT_OF_HOST_MEMORY))
        return error;
    TRY(error_restate(error, STATUS_INVALID_ARGUMENT, "the journal is damaged"));
    name->deadline = restore_time(restore, use->deadline);
    name->evictable.last_use = ++ledger->use_count;
    name_review(ledger, name, false);
    record_name_use(ledger, name);
    return NULL;
}

/* In the order of their last use, which is that of eviction. */
static gpupool_error *restore_sealed_names(struct restore *restore, const gpupool_error *why)
{
    const struct saved_list *uses = &restore->saved->lists[RECORD_NAME_USE];
    struct ranked *order = calloc(uses->count + 1, sizeof *order);
    if (!order)
        return error_no_memory();
    for (size_t i = 0; i < uses->count; i++)
        order[i] =
            (struct ranked){((const struct stored_name_use *)uses->items[i].bytes)->last_use, i};
    ranked_sort(order, uses->count);
    gpupool_error *error = NULL;
    for (size_t i = 0; i < uses->count && !error; i++)
        error = restore_sealed_name(restore, uses->items[order[i].index].bytes, why);
    free(order);
    return error;
}

/* After the sealed names. */
static gpupool_error *restore_drafts(struct restore *restore)
{
    const struct saved_list *names = &restore->saved->lists[RECORD_NAME];
    for (size_t i = 0; i < names->count; i++)
        if (!((const struct stored_name *)names->items[i].bytes)->is_sealed)
            TRY(add_name(restore, names->items[i], &(struct name_contents){0},
                         &(struct name *){NULL}));
    if (restore->ledger->name_count + restore->losses.name_count != names->count)
        return saved_damage("a name has no use");
    return NULL;
}

gpupool_error *restore_owners(struct restore *restore, const gpupool_error *why)
{
    const struct saved_list *holds = &restore->saved->lists[RECORD_HOLD];
    const struct saved_list *mappings = &restore->saved->lists[RECORD_MAPPING];
    for (size_t i = 0; i < holds->count; i++)
        TRY(restore_hold(restore, holds->items[i].bytes));
    for (size_t i = 0; i < mappings->count; i++)
        TRY(restore_mapping(restore, mappings->items[i]));
    TRY(restore_sealed_names(restore, why));
    return restore_drafts(restore);
}
