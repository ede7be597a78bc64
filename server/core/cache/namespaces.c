#include "server/core/cache/namespaces.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/cache/table.h"
#include "server/core/internal.h"
#include "server/core/records.h"

static int compare_names(const struct cache_namespace *a, const struct cache_namespace *b)
{
    return strcmp(a->name, b->name);
}

static int compare_ids(const struct cache_namespace *a, const struct cache_namespace *b)
{
    return compare_u64(a->id, b->id);
}

TREE_DEFINE(namespaces_by_name, cache_namespace, by_name, compare_names)
TREE_DEFINE(namespaces_by_id, cache_namespace, by_id, compare_ids)

struct cache_namespace *namespace_find(struct tenant_cache *own, const char *name)
{
    if (!own)
        return NULL;
    return RB_FIND(namespaces_by_name, &own->by_name, &(struct cache_namespace){.name = name});
}

struct cache_namespace *namespace_after(struct ledger *ledger, struct scope scope, uint64_t id)
{
    struct cache_namespace key = {.id = add_ceiling(id, 1)}, *first = NULL;
    struct tenant_cache *own;
    LIST_FOREACH (own, &ledger->cache.tenants, in_cache) {
        if (!scope_includes(scope, own->account->tenant))
            continue;
        struct cache_namespace *next = RB_NFIND(namespaces_by_id, &own->by_id, &key);
        if (next && (!first || next->id < first->id))
            first = next;
    }
    return first;
}

static gpupool_error *add_namespace(struct ledger *ledger, struct tenant_cache *own,
                                    const char *name, struct cache_namespace **out)
{
    if (own->namespace_count >= MAX_NAMESPACES)
        return error_new(STATUS_LIMIT_EXCEEDED, "there are %d namespaces, the limit",
                         MAX_NAMESPACES);
    size_t size = strlen(name) + 1;
    struct cache_namespace *added = calloc(1, sizeof *added + size);
    if (!added || !entry_table_init(&added->table)) {
        free(added);
        return error_no_memory();
    }
    added->owner = own;
    added->name = memcpy(added + 1, name, size);
    added->serial = ++ledger->serial_count;
    do
        added->id = ledger_random_id(ledger);
    while (RB_INSERT(namespaces_by_id, &own->by_id, added));
    RB_INSERT(namespaces_by_name, &own->by_name, added);
    own->namespace_count++;
    record_namespace(ledger, added);
    *out = added;
    return NULL;
}

gpupool_error *namespace_retain(struct ledger *ledger, struct tenant_cache *own, const char *name,
                                struct cache_namespace **out)
{
    struct cache_namespace *found = namespace_find(own, name);
    if (!found)
        TRY(add_namespace(ledger, own, name, &found));
    found->references++;
    *out = found;
    return NULL;
}

/* Without its record, a restore passes over its entries. */
static void hide(struct ledger *ledger, struct cache_namespace *name_space)
{
    struct tenant_cache *own = name_space->owner;
    RB_REMOVE(namespaces_by_name, &own->by_name, name_space);
    RB_REMOVE(namespaces_by_id, &own->by_id, name_space);
    SUBTRACT(own->namespace_count, 1);
    journal_erase(ledger->journal, &name_space->record);
}

void namespace_release(struct ledger *ledger, struct cache_namespace *name_space)
{
    SUBTRACT(name_space->references, 1);
    if (name_space->references > 0)
        return;
    if (name_space->is_cleared)
        LIST_REMOVE(name_space, in_cleared);
    else
        hide(ledger, name_space);
    entry_table_destroy(&name_space->table);
    free(name_space);
}

void namespace_clear(struct ledger *ledger, struct cache_namespace *name_space)
{
    INVARIANT(!name_space->is_cleared);
    hide(ledger, name_space);
    name_space->is_cleared = true;
    LIST_INSERT_HEAD(&name_space->owner->cleared, name_space, in_cleared);
    SUBTRACT(name_space->owner->value_bytes, name_space->value_bytes);
    SUBTRACT(ledger->activity.cache_bytes, name_space->value_bytes);
    SUBTRACT(ledger->activity.cache_entries, name_space->table.entry_count);
    ledger->cache.has_chores = true;
}

struct cache_entry *namespace_next_to_sweep(struct cache_namespace *name_space)
{
    const struct entry_table *table = &name_space->table;
    INVARIANT(name_space->is_cleared);
    if (table->entry_count == 0)
        return NULL;
    while (!table->buckets[name_space->swept_buckets])
        name_space->swept_buckets++;
    return table->buckets[name_space->swept_buckets];
}
