#include "server/core/cache/entries.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/cache/namespaces.h"
#include "server/core/cache/pages.h"
#include "server/core/cache/policy.h"
#include "server/core/cache/table.h"
#include "server/core/internal.h"
#include "server/core/records.h"

gpupool_error *entry_begin(struct ledger *ledger, struct tenant_cache *own, const char *name_space,
                           struct cache_key key, uint64_t size_bytes, struct cache_entry **out)
{
    INVARIANT(key.size <= MAX_CACHE_KEY_BYTES && size_bytes > 0 && size_bytes <= MAX_VALUE_BYTES);
    struct cache_entry *entry = malloc(sizeof *entry + key.size);
    if (!entry)
        return error_no_memory();
    *entry = (struct cache_entry){.hash = key.hash,
                                  .key_bytes = (uint16_t)key.size,
                                  .size_bytes = (uint32_t)size_bytes,
                                  .references = 1};
    gpupool_error *error = namespace_retain(ledger, own, name_space, &entry->name_space);
    if (error) {
        free(entry);
        return error;
    }
    memcpy(entry->key, key.bytes, key.size);
    TAILQ_INSERT_TAIL(&own->unfinished, entry, in_queue);
    own->index_bytes += entry_index_bytes(key.size);
    *out = entry;
    return NULL;
}

gpupool_error *entry_extend(struct cache_entry *entry, struct fragment *last, struct interval where,
                            struct fragment **out)
{
    INVARIANT(entry->state == ENTRY_UNFINISHED && (last ? !last->next : !entry->first.page));
    struct tenant_cache *own = entry->name_space->owner;
    struct fragment *fragment = last ? calloc(1, sizeof *fragment) : &entry->first;
    if (!fragment)
        return error_no_memory();
    gpupool_error *error = fragment_place(own, fragment, where);
    if (error) {
        if (last)
            free(fragment);
        return error;
    }
    fragment->entry = entry;
    own->taken_bytes += fragment->size;
    if (last) {
        last->next = fragment;
        own->index_bytes += FRAGMENT_INDEX_BYTES;
    }
    *out = fragment;
    return NULL;
}

static void count_stored(struct ledger *ledger, const struct cache_entry *entry,
                         enum ledger_change change)
{
    struct cache_namespace *name_space = entry->name_space;
    count_change(&name_space->value_bytes, change, entry->size_bytes);
    if (name_space->is_cleared)
        return;
    count_change(&name_space->owner->value_bytes, change, entry->size_bytes);
    count_change(&ledger->activity.cache_bytes, change, entry->size_bytes);
    count_change(&ledger->activity.cache_entries, change, 1);
}

bool entry_store(struct ledger *ledger, struct cache_entry *entry)
{
    INVARIANT(entry->state == ENTRY_UNFINISHED && entry_is_alive(entry));
    struct cache_namespace *name_space = entry->name_space;
    struct cache_key key = {entry->key, entry->key_bytes, entry->hash};
    bool is_present = entry_table_find(&name_space->table, key) != NULL;
    if (is_present || !record_entry(ledger, entry)) {
        entry_remove(ledger, entry);
        return is_present;
    }
    struct cache_entry *crowding = entry_table_crowding(&name_space->table, entry->hash);
    if (crowding)
        entry_evict(ledger, crowding);
    TAILQ_REMOVE(&name_space->owner->unfinished, entry, in_queue);
    policy_add(&name_space->owner->policy, entry);
    entry_table_add(&name_space->table, entry);
    count_stored(ledger, entry, LEDGER_ADD);
    ledger->activity.cache_puts++;
    return true;
}

/* ---- Its end ---- */

/* Does what has become possible for one that is gone. */
static void let_go(struct ledger *ledger, struct cache_entry *entry)
{
    if (entry->state != ENTRY_GONE || entry->pins)
        return;
    for (struct fragment *fragment = &entry->first, *next; fragment && fragment->page;
         fragment = next) {
        next = fragment->next;
        fragment_unplace(ledger, fragment);
        if (fragment != &entry->first)
            free(fragment);
    }
    entry->first = (struct fragment){0};
    if (entry->references == 0)
        free(entry);
}

void entry_remove(struct ledger *ledger, struct cache_entry *entry)
{
    INVARIANT(entry->state != ENTRY_GONE);
    struct cache_namespace *name_space = entry->name_space;
    struct tenant_cache *own = name_space->owner;
    if (entry_is_stored(entry)) {
        count_stored(ledger, entry, LEDGER_REMOVE);
        entry_table_remove(&name_space->table, entry, name_space->is_cleared);
        policy_remove(&own->policy, entry);
        journal_erase(ledger->journal, &entry->record);
    } else {
        TAILQ_REMOVE(&own->unfinished, entry, in_queue);
    }
    SUBTRACT(own->index_bytes, entry_index_bytes(entry->key_bytes));
    for (const struct fragment *fragment = &entry->first; fragment; fragment = fragment->next) {
        SUBTRACT(own->taken_bytes, fragment->size);
        if (fragment->next)
            SUBTRACT(own->index_bytes, FRAGMENT_INDEX_BYTES);
    }
    entry->state = ENTRY_GONE;
    entry->name_space = NULL;
    namespace_release(ledger, name_space);
    let_go(ledger, entry);
}

void entry_evict(struct ledger *ledger, struct cache_entry *entry)
{
    if (entry_is_stored(entry) && entry_is_alive(entry))
        ledger->activity.cache_evictions++;
    entry_remove(ledger, entry);
}

void entry_release(struct ledger *ledger, struct cache_entry *entry)
{
    SUBTRACT(entry->references, 1);
    if (entry->state == ENTRY_UNFINISHED)
        entry_remove(ledger, entry);
    else
        let_go(ledger, entry);
}

void entry_unpin(struct ledger *ledger, struct cache_entry *entry)
{
    SUBTRACT(entry->pins, 1);
    let_go(ledger, entry);
}
