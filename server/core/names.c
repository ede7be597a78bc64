#include "server/core/names.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/eviction.h"
#include "server/core/internal.h"
#include "server/core/records.h"

/* The reply that opens a name has all of it, and must fit a stock client's 4 MiB. */
#define MAX_DESCRIPTION_BYTES (7 * MIB / 2)
enum { DESCRIPTION_BYTES_EACH = 128 };

static struct name *find_in(struct tenant_account *account, const char *text)
{
    return RB_FIND(names_by_text, &account->names_by_text, &(struct name){.text = text});
}

struct name *name_find(struct tenant_account *account, const char *text)
{
    return account ? find_in(account, text) : NULL;
}

struct name *name_after(struct ledger *ledger, struct scope scope, uint64_t id)
{
    struct name key = {.id = add_ceiling(id, 1)}, *first = NULL;
    FOR_EACH_ACCOUNT (account, ledger, scope) {
        struct name *next = RB_NFIND(names_by_id, &account->names, &key);
        if (next && (!first || next->id < first->id))
            first = next;
    }
    return first;
}

static void review_eviction(struct ledger *ledger, struct name *name, bool was_used)
{
    if (name->is_evictable)
        evictable_review(ledger, &name->evictable, name_is_unused(name), was_used);
}

void name_note_unmapping(struct ledger *ledger, struct name *name)
{
    SUBTRACT(name->mapping_count, 1);
    review_eviction(ledger, name, true);
    record_name_use(ledger, name);
}

void name_review(struct ledger *ledger, struct name *name, bool was_used)
{
    INVARIANT(!name->writer);
    if (name->is_lingering)
        RB_REMOVE(names_by_deadline, &ledger->lingering, name);
    if (was_used)
        name->deadline = ledger->now + name->linger;
    name->is_lingering = !name->is_kept && name->hold_count == 0;
    if (name->is_lingering)
        RB_INSERT(names_by_deadline, &ledger->lingering, name);
    unheld_names_review(ledger, name, name->hold_count == 0);
    review_eviction(ledger, name, was_used);
    if (was_used)
        record_name_use(ledger, name);
}

static void evict(struct ledger *ledger, struct evictable *evictable, gpupool_error *why)
{
    struct name *name = CONTAINER_OF(evictable, struct name, evictable);
    INVARIANT(name_is_unused(name));
    if (ledger->config.on_eviction)
        ledger->config.on_eviction(&ledger->config, name, why);
    event_record_eviction(ledger, name, why);
    name_delete(ledger, name);
}

gpupool_error *name_add(struct ledger *ledger, const struct name *model, struct name **out)
{
    struct tenant_account *account = model->account;
    size_t size = strlen(model->text) + 1;
    struct name *name = malloc(sizeof *name + size);
    if (!name)
        return error_no_memory();
    if (!tenant_charge(&account->tenant->names, 1, MAX_NAMES)) {
        free(name);
        return error_new(STATUS_LIMIT_EXCEEDED, "there are %d names, the limit; delete one first",
                         MAX_NAMES);
    }
    *name = *model;
    name->text = memcpy(name + 1, model->text, size);
    name->serial = ++ledger->serial_count;
    labels_retain(name->labels);
    do
        name->id = model->id ? model->id : ledger_random_id(ledger);
    while (RB_INSERT(names_by_id, &account->names, name));
    RB_INSERT(names_by_text, &account->names_by_text, name);
    if (name->writer)
        LIST_INSERT_HEAD(&name->writer->drafts, name, in_writer);
    ledger->name_count++;
    record_name(ledger, name);
    *out = name;
    return NULL;
}

static gpupool_error *begin_draft(struct ledger *ledger, struct lease *lease, const char *text,
                                  struct name **out)
{
    struct name model = {.text = text,
                         .account = lease->account,
                         .writer = lease,
                         .writer_id = lease->id,
                         .created_at = ledger->wall_now,
                         .labels = lease->labels};
    gpupool_error *error = name_add(ledger, &model, out);
    if (!error_is(error, STATUS_LIMIT_EXCEEDED))
        return error;
    return event_record(ledger, EVENT_REFUSED, holder_of(lease, 0), HEAP_DEVICE, error);
}

gpupool_error *name_open(struct ledger *ledger, struct lease *lease, const char *text,
                         bool may_create, struct name **out)
{
    struct name *name = find_in(lease->account, text);
    if (!name && may_create)
        return begin_draft(ledger, lease, text, out);
    if (!name)
        return error_new(STATUS_NOT_FOUND, "there is no name \"%s\" on device %u",
                         text_escaped(text).text, ledger->config.device_index);
    if (name->writer && !(may_create && name->writer == lease))
        return error_new(STATUS_NOT_FOUND,
                         "the name \"%s\" is not sealed yet: lease %" PRIu64 " is writing it",
                         text_escaped(text).text, name->writer_id);
    if (!name->writer) {
        TRY(lease_hold(ledger, lease, name->allocations, name->count));
        /* Nobody can hold one without allocations, so opening it starts its linger afresh. */
        name_review(ledger, name, true);
    }
    *out = name;
    return NULL;
}

static bool is_repeat(const struct name *name, const struct name_contents *contents)
{
    bool is_same = name->count == contents->count &&
                   name->metadata_bytes == contents->metadata_bytes &&
                   (!name->metadata_bytes ||
                    memcmp(name_metadata(name), contents->metadata, name->metadata_bytes) == 0);
    for (size_t i = 0; is_same && i < name->count; i++)
        is_same = name->allocations[i]->id == contents->allocation_ids[i];
    return is_same;
}

/* Marks an allocation as the name's, so that one that is listed twice is noticed. */
static gpupool_error *claim(struct name *name, const struct allocation *allocation)
{
    struct shared_owners *owners = allocation->shared_owners;
    uint64_t id = allocation->id;
    if (owners->name == name)
        return error_new(STATUS_INVALID_ARGUMENT, "allocation %" PRIu64 " is listed twice", id);
    if (owners->name)
        return error_new(STATUS_SEALED, "allocation %" PRIu64 " already belongs to the name \"%s\"",
                         id, text_escaped(owners->name->text).text);
    if (allocation->write_pins)
        return error_new(STATUS_WRONG_STATE, "a write to allocation %" PRIu64 " is still under way",
                         id);
    owners->name = name;
    return NULL;
}

static gpupool_error *charge_contents(struct name *name, const struct name_contents *contents,
                                      struct allocation **list)
{
    struct tenant *tenant = name->account->tenant;
    if (!tenant_charge(&tenant->metadata_bytes, contents->metadata_bytes,
                       MAX_TENANT_METADATA_BYTES))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the metadata of all names would pass the limit of %s",
                         format_size(MAX_TENANT_METADATA_BYTES).text);
    name->evictable = (struct evictable){
        .account = name->account, .allocations = list, .count = contents->count, .evict = evict};
    if (!contents->is_evictable)
        return NULL;
    gpupool_error *error = evictable_begin(&name->evictable);
    if (error)
        SUBTRACT(tenant->metadata_bytes, contents->metadata_bytes);
    return error;
}

static void take_contents(struct ledger *ledger, struct name *name,
                          const struct name_contents *contents, struct allocation **list)
{
    if (name->writer)
        LIST_REMOVE(name, in_writer);
    name->writer = NULL;
    name->allocations = list;
    name->count = contents->count;
    name->linger = contents->linger;
    name->is_kept = contents->is_kept;
    name->is_evictable = contents->is_evictable;
    if (name->is_evictable)
        ledger->evictable_name_count++;
    name->metadata_bytes = contents->metadata_bytes;
    if (name->metadata_bytes)
        memcpy(name_metadata(name), contents->metadata, name->metadata_bytes);
    for (size_t i = 0; i < name->count; i++) {
        list[i]->shared_owners->is_sealed = true;
        record_allocation(ledger, list[i]);
        name->hold_count += list[i]->shared_owners->hold_count;
        name->mapping_count += list[i]->shared_owners->mapping_count;
        name->heap_usages[list[i]->spec.heap].name = name;
        name->heap_usages[list[i]->spec.heap].bytes += usage_of(list[i]).active_bytes;
    }
    record_name(ledger, name);
}

gpupool_error *name_fill(struct ledger *ledger, struct name *name,
                         const struct name_contents *contents, allocation_finder *find)
{
    struct allocation **list =
        malloc(contents->count * sizeof(void *) + contents->metadata_bytes + 1);
    if (!list)
        return error_no_memory();
    gpupool_error *error = NULL;
    size_t claimed = 0, description_bytes = contents->metadata_bytes;
    while (claimed < contents->count) {
        error = find(ledger, name, contents->allocation_ids[claimed], &list[claimed]);
        if (!error)
            error = claim(name, list[claimed]);
        if (error)
            break;
        const struct allocation_spec *spec = &list[claimed++]->spec;
        description_bytes +=
            DESCRIPTION_BYTES_EACH + strlen(spec->label) + strlen(spec->element_type);
    }
    if (!error && description_bytes > MAX_DESCRIPTION_BYTES)
        error = error_new(
            STATUS_INVALID_ARGUMENT,
            "the metadata and the allocations' labels take %s together, and the limit is %s",
            format_size(description_bytes).text, format_size(MAX_DESCRIPTION_BYTES).text);
    if (!error)
        error = charge_contents(name, contents, list);
    if (!error) {
        take_contents(ledger, name, contents, list);
        return NULL;
    }
    while (claimed)
        list[--claimed]->shared_owners->name = NULL;
    free(list);
    return error;
}

static gpupool_error *find_writers_own(struct ledger *ledger, const struct name *name, uint64_t id,
                                       struct allocation **out)
{
    TRY(allocation_resolve(
        ledger, &(struct alloc_range){.lease_id = name->writer_id, .allocation_id = id}, out));
    return allocation_make_shared(ledger, *out);
}

gpupool_error *name_seal(struct ledger *ledger, struct lease *lease, const char *text,
                         const struct name_contents *contents)
{
    struct name *name = find_in(lease->account, text);
    if (name && !name->writer) {
        if (name->writer_id == lease->id && is_repeat(name, contents))
            return NULL;
        return error_new(STATUS_SEALED, "the name \"%s\" is sealed already",
                         text_escaped(text).text);
    }
    if (!name || name->writer != lease)
        return error_new(STATUS_WRONG_STATE,
                         "lease %" PRIu64 " is not the writer of \"%s\": it did not open the name "
                         "to create it, or the name was deleted since",
                         lease->id, text_escaped(text).text);

    /* What a guest leaves behind must not keep memory from those who come after it. */
    struct name_contents allowed = *contents;
    allowed.is_evictable |= lease_is_confined(lease);
    TRY(name_fill(ledger, name, &allowed, find_writers_own));
    name_review(ledger, name, true);
    return NULL;
}

void name_delete(struct ledger *ledger, struct name *name)
{
    if (name->writer)
        LIST_REMOVE(name, in_writer);
    if (name->is_lingering)
        RB_REMOVE(names_by_deadline, &ledger->lingering, name);
    if (name->is_evictable) {
        evictable_end(ledger, &name->evictable);
        SUBTRACT(ledger->evictable_name_count, 1);
    }
    unheld_names_review(ledger, name, false);
    RB_REMOVE(names_by_id, &name->account->names, name);
    RB_REMOVE(names_by_text, &name->account->names_by_text, name);
    for (size_t i = 0; i < name->count; i++) {
        INVARIANT(name->allocations[i]->shared_owners->name == name);
        name->allocations[i]->shared_owners->name = NULL;
        shared_owners_review(ledger, name->allocations[i]);
    }
    SUBTRACT(ledger->name_count, 1);
    SUBTRACT(name->account->tenant->names, 1);
    SUBTRACT(name->account->tenant->metadata_bytes, name->metadata_bytes);
    journal_erase(ledger->journal, &name->record);
    journal_erase(ledger->journal, &name->use_record);
    labels_drop(name->labels);
    free(name->allocations);
    free(name);
}
