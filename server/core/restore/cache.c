#include "server/core/restore/cache.h"

#include <stdlib.h>

#include "common/rendezvous.h"
#include "server/core/restore/pools.h"

/* Takes the extent beneath an address as a page, unless the tenant has it already. NOT_FOUND if the
 * extent is gone. */
static gpupool_error *require_page(struct ledger *ledger, struct tenant_cache *own,
                                   uint64_t address)
{
    struct pool *pool = &ledger->heaps[HEAP_DEVICE].pool;
    if (page_at(own, address))
        return NULL;
    if (address >= ARENA_COUNT * pool->arena_bytes)
        return saved_damage("an entry lies where none can");
    if (pool_granule_at(pool, address)->count == 0)
        return error_new(STATUS_NOT_FOUND, "its extent is gone");
    struct interval extent = pool_extent_at(pool, address);
    const struct span *hole = span_set_find(&pool_arena_at(pool, address)->ready, extent.start);
    if (!hole || span_end(hole) < extent.end)
        return saved_damage("an entry lies on memory that is another's");
    struct cache_page *page = NULL;
    TRY(page_take(ledger, own, extent, &page));
    dirty_mark(&page->block->dirty, (struct interval){0, page->size});
    return NULL;
}

static gpupool_error *place_fragments(struct restore *restore, struct cache_entry *entry,
                                      const struct stored_fragment *stored, size_t count)
{
    struct fragment *last = NULL;
    uint64_t left_bytes = round_up(entry->size_bytes, CACHE_UNIT_BYTES);
    for (size_t i = 0; i < count; i++) {
        struct pool_place place = {0};
        if (stored[i].size == 0 || stored[i].size > left_bytes ||
            (stored[i].start | stored[i].size) % CACHE_UNIT_BYTES != 0)
            return saved_damage("an entry has an impossible fragment");
        left_bytes -= stored[i].size;
        TRY(restore_find_place(restore, HEAP_DEVICE, 0, stored[i].start, &place));
        TRY(require_page(restore->ledger, entry->name_space->owner, place.start));
        gpupool_error *error = entry_extend(
            entry, last, (struct interval){place.start, place.start + stored[i].size}, &last);
        if (error_is(error, STATUS_OUT_OF_HOST_MEMORY))
            return error;
        TRY(error_restate(error, STATUS_INVALID_ARGUMENT, "the journal is damaged"));
    }
    return left_bytes ? saved_damage("an entry lacks some of its fragments") : NULL;
}

/* It leaves *out_owner NULL if the namespace was cleared, or its tenant has been removed. */
static gpupool_error *find_namespace(struct restore *restore, uint64_t serial,
                                     const char **out_name, struct tenant_cache **out_owner)
{
    const struct reference *reference = restore_find(restore, RECORD_NAMESPACE, serial);
    if (!reference)
        return NULL;
    const struct stored_namespace *stored = reference->record.bytes;
    struct record_tail tail = record_tail_of(reference->record, sizeof *stored);
    struct tenant_account *account = NULL;
    *out_name = record_take_text(&tail, MAX_NAMESPACE_BYTES);
    if (!**out_name)
        return saved_damage("a namespace has no name");
    TRY(restore_account(restore, stored->account, false, &account));
    if (!account || !account->tenant->is_configured)
        return NULL;
    return tenant_cache_require(restore->ledger, account, out_owner);
}

static gpupool_error *restore_entry(struct restore *restore, struct saved_record record)
{
    const struct stored_entry *stored = record.bytes;
    struct record_tail tail = record_tail_of(record, sizeof *stored);
    const struct stored_fragment *fragments =
        record_take_bytes(&tail, stored->fragment_count * sizeof *fragments);
    struct cache_key key = {tail.next, (size_t)(tail.end - tail.next), 0};
    if (key.size == 0 || key.size > MAX_CACHE_KEY_BYTES || stored->size_bytes == 0 ||
        stored->size_bytes > MAX_VALUE_BYTES)
        return saved_damage("an entry is impossible");
    const char *name = NULL;
    struct tenant_cache *own = NULL;
    TRY(find_namespace(restore, stored->name_space, &name, &own));
    if (!own)
        return NULL;

    struct cache_entry *entry = NULL;
    key.hash = cache_key_hash(cache_namespace_seed(name), key.bytes, key.size);
    TRY(entry_begin(restore->ledger, own, name, key, stored->size_bytes, &entry));
    gpupool_error *error = place_fragments(restore, entry, fragments, stored->fragment_count);
    if (!error && !entry_store(restore->ledger, entry))
        error = error_no_memory();
    entry_release(restore->ledger, entry);
    if (!error_is(error, STATUS_NOT_FOUND))
        return error;
    error_free(error);
    return NULL;
}

gpupool_error *restore_cache(struct restore *restore)
{
    const struct saved_list *list = &restore->saved->lists[RECORD_ENTRY];
    struct ranked *order = calloc(list->count + 1, sizeof *order);
    if (!order)
        return error_no_memory();
    for (size_t i = 0; i < list->count; i++)
        order[i] = (struct ranked){((const struct stored_entry *)list->items[i].bytes)->serial, i};
    ranked_sort(order, list->count);
    gpupool_error *error = NULL;
    for (size_t i = 0; i < list->count && !error; i++)
        error = restore_entry(restore, list->items[order[i].index]);
    free(order);
    return error;
}
