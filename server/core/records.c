#include "server/core/records.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/allocation.h"
#include "server/core/names.h"

_Static_assert((int)HEAP_COUNT == (int)STORED_HEAPS, "a new heap needs a new version");

/* The most that any record has is a name's. */
struct parts {
    struct iovec items[4 + 2 * MAX_LABELS];
    size_t count;
};

static struct iovec text_part(const char *text)
{
    return (struct iovec){(char *)text, strlen(text) + 1};
}

static void add_labels(struct parts *parts, const struct labels *labels)
{
    for (size_t i = 0; labels && i < labels->count; i++) {
        parts->items[parts->count++] = text_part(labels->items[i].key);
        parts->items[parts->count++] = text_part(labels->items[i].value);
    }
}

static uint64_t serial_of(const struct reservation *reservation)
{
    return reservation ? reservation->serial : 0;
}

void record_account(struct ledger *ledger, struct tenant_account *account)
{
    if (!ledger->journal)
        return;
    struct stored_account stored = {account->serial, account->num_quota_refusals};
    const struct iovec parts[] = {{&stored, sizeof stored}, text_part(account->tenant->name)};
    journal_write(ledger->journal, &account->record, RECORD_ACCOUNT, parts, COUNT_OF(parts));
}

void record_reservation(struct ledger *ledger, struct reservation *reservation)
{
    if (!ledger->journal)
        return;
    struct stored_reservation stored = {.serial = reservation->serial,
                                        .account = reservation->account->serial,
                                        .size_bytes = reservation->size_bytes,
                                        .pool_key = reservation->pool.key,
                                        .report_sequence = reservation->report_sequence,
                                        .is_external = reservation->is_external,
                                        .was_measured = reservation->was_measured,
                                        .has_overrun = reservation->has_overrun};
    journal_write(ledger->journal, &reservation->record, RECORD_RESERVATION,
                  &(struct iovec){&stored, sizeof stored}, 1);
}

void record_lease(struct ledger *ledger, struct lease *lease)
{
    if (!ledger->journal)
        return;
    struct stored_lease stored = {.serial = lease->serial,
                                  .account = lease->account->serial,
                                  .reservation = lease->parent ? 0 : serial_of(lease->reservation),
                                  .id = lease->id,
                                  .parent_id = lease->parent ? lease->parent->id : 0,
                                  .ttl = lease->ttl,
                                  .created_at = lease->created_at,
                                  .limit_bytes = lease->limit_bytes,
                                  .has_token = lease->token != NULL};
    if (lease->token)
        memcpy(stored.token_hash, lease->token->hash, sizeof stored.token_hash);
    struct parts parts = {{{&stored, sizeof stored}, text_part(lease->key)}, 2};
    add_labels(&parts, lease->labels);
    journal_write(ledger->journal, &lease->record, RECORD_LEASE, parts.items, parts.count);
}

void record_extent(struct ledger *ledger, struct record *record, const struct pool *pool,
                   const struct span *where, uint64_t key)
{
    if (!ledger->journal)
        return;
    struct stored_extent stored = {
        .heap = pool->heap, .start = where->start, .size = where->size, .key = key};
    if (pool != &ledger->heaps[pool->heap].pool)
        stored.reservation = CONTAINER_OF(pool, struct reservation, pool)->serial;
    journal_write(ledger->journal, record, RECORD_EXTENT, &(struct iovec){&stored, sizeof stored},
                  1);
}

static uint16_t flags_of(const struct allocation *allocation)
{
    uint16_t flags = 0;
    if (allocation->spec.is_mappable)
        flags |= STORED_MAPPABLE;
    if (allocation->spec.is_wrapped)
        flags |= STORED_WRAPPED;
    if (allocation->shared_owners)
        flags |= STORED_SHARED;
    if (allocation->shared_owners && allocation->shared_owners->is_sealed)
        flags |= STORED_SEALED;
    return flags;
}

void record_allocation(struct ledger *ledger, struct allocation *allocation)
{
    if (!ledger->journal)
        return;
    const struct allocation_spec *spec = &allocation->spec;
    const struct dedicated *dedicated = allocation->dedicated;
    const struct shared_owners *owners = allocation->shared_owners;
    struct stored_allocation stored = {
        .id = allocation->id,
        .owner = owners ? owners->account->serial : allocation->lease->serial,
        .reservation = serial_of(allocation->reservation),
        .start_or_key = dedicated ? dedicated->key : allocation->block.start,
        .export_key = dedicated ? dedicated->export_key : 0,
        .size_bytes = spec->size_bytes,
        .element_size = spec->element_size,
        .session_id = allocation->origin.session_id,
        .epoch = allocation->origin.epoch,
        .alignment = (uint32_t)spec->alignment,
        .heap = (uint16_t)spec->heap,
        .flags = flags_of(allocation),
    };
    const struct iovec parts[] = {
        {&stored, sizeof stored}, text_part(spec->label), text_part(spec->element_type)};
    journal_write(ledger->journal, &allocation->record, RECORD_ALLOCATION, parts, COUNT_OF(parts));
}

void record_hold(struct ledger *ledger, struct hold *hold)
{
    if (!ledger->journal)
        return;
    struct stored_hold stored = {.lease_id = hold->lease->id,
                                 .allocation_id = hold->allocation_id,
                                 .session_id = hold->origin.session_id,
                                 .epoch = hold->origin.epoch};
    journal_write(ledger->journal, &hold->record, RECORD_HOLD,
                  &(struct iovec){&stored, sizeof stored}, 1);
}

void record_mapping(struct ledger *ledger, struct mapping *mapping)
{
    if (!ledger->journal)
        return;
    struct stored_mapping stored = {.account = allocation_account(mapping->allocation)->serial,
                                    .allocation_id = mapping->allocation->id,
                                    .lease_id = mapping->lease_id,
                                    .parent_lease_id = mapping->parent_lease_id,
                                    .job_lease_id = mapping->job_lease_id,
                                    .connection_key = mapping->connection_key,
                                    .is_answered = mapping->is_answered};
    struct parts parts = {{{&stored, sizeof stored}}, 1};
    add_labels(&parts, mapping->labels);
    journal_write(ledger->journal, &mapping->record, RECORD_MAPPING, parts.items, parts.count);
}

void record_name(struct ledger *ledger, struct name *name)
{
    if (!ledger->journal)
        return;
    struct stored_name stored = {.serial = name->serial,
                                 .account = name->account->serial,
                                 .id = name->id,
                                 .writer_id = name->writer_id,
                                 .created_at = name->created_at,
                                 .linger = name->linger,
                                 .count = (uint32_t)name->count,
                                 .metadata_bytes = (uint32_t)name->metadata_bytes,
                                 .is_sealed = !name->writer,
                                 .is_kept = name->is_kept,
                                 .is_evictable = name->is_evictable};
    uint64_t ids[MAX_BATCH_ITEMS];
    INVARIANT(name->count <= COUNT_OF(ids));
    for (size_t i = 0; i < name->count; i++)
        ids[i] = name->allocations[i]->id;
    void *metadata = name->allocations ? name_metadata(name) : NULL;
    struct parts parts = {{{&stored, sizeof stored},
                           {ids, name->count * sizeof *ids},
                           {metadata, name->metadata_bytes},
                           text_part(name->text)},
                          4};
    add_labels(&parts, name->labels);
    journal_write(ledger->journal, &name->record, RECORD_NAME, parts.items, parts.count);
}

void record_name_use(struct ledger *ledger, struct name *name)
{
    if (!ledger->journal)
        return;
    struct stored_name_use stored = {name->serial, name->deadline, name->evictable.last_use};
    journal_write(ledger->journal, &name->use_record, RECORD_NAME_USE,
                  &(struct iovec){&stored, sizeof stored}, 1);
}

void record_namespace(struct ledger *ledger, struct cache_namespace *name_space)
{
    if (!ledger->journal)
        return;
    struct stored_namespace stored = {name_space->serial, name_space->owner->account->serial};
    const struct iovec parts[] = {{&stored, sizeof stored}, text_part(name_space->name)};
    journal_write(ledger->journal, &name_space->record, RECORD_NAMESPACE, parts, COUNT_OF(parts));
}

bool record_entry(struct ledger *ledger, struct cache_entry *entry)
{
    if (!ledger->journal)
        return true;
    struct stored_entry stored = {.serial = ++ledger->serial_count,
                                  .name_space = entry->name_space->serial,
                                  .size_bytes = entry->size_bytes};
    const struct fragment *fragment = &entry->first;
    for (; fragment; fragment = fragment->next)
        stored.fragment_count++;
    struct stored_fragment *fragments =
        reallocarray(NULL, stored.fragment_count, sizeof *fragments);
    if (!fragments)
        return false;
    size_t count = 0;
    for (fragment = &entry->first; fragment; fragment = fragment->next)
        fragments[count++] =
            (struct stored_fragment){fragment->page->start + fragment->offset, fragment->size};
    const struct iovec parts[] = {{&stored, sizeof stored},
                                  {fragments, count * sizeof *fragments},
                                  {entry->key, entry->key_bytes}};
    journal_write(ledger->journal, &entry->record, RECORD_ENTRY, parts, COUNT_OF(parts));
    free(fragments);
    return true;
}

void ledger_commit_records(struct ledger *ledger)
{
    if (!ledger->journal)
        return;
    struct summary summary;
    summary.now = ledger->now;
    summary.has_failed = ledger->failure[0] != '\0';
    summary.restore_count = ledger->restore_count;
    summary.event_count = ledger->event_count;
    summary.external_baseline_bytes = ledger->external_baseline_bytes;
#define OF_HEAP(name) summary.heaps[heap].name = ledger->heaps[heap].name;
#define OF_ACTIVITY(name) summary.name = ledger->activity.name;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++) {
        STORED_HEAP_COUNTERS(OF_HEAP)
    }
    STORED_ACTIVITY_COUNTERS(OF_ACTIVITY)
    journal_commit(ledger->journal, &summary);
}
