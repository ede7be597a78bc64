#include "server/core/cache/check.h"

#include "server/core/cache/entries.h"
#include "server/core/cache/pages.h"
#include "server/core/cache/table.h"

struct cache_count {
    uint64_t taken_bytes, index_bytes, value_bytes, entry_count, queued_count;
};

static const char *count_entry(const struct tenant_cache *own, const struct cache_entry *entry,
                               struct cache_count *count)
{
    uint64_t room = 0;
    for (const struct fragment *fragment = &entry->first; fragment && fragment->page;
         fragment = fragment->next) {
        if (fragment->entry != entry || fragment->page->owner != own)
            return "a fragment is on another tenant's page, or of another entry";
        room += fragment->size;
        if (fragment->next)
            count->index_bytes += FRAGMENT_INDEX_BYTES;
    }
    count->taken_bytes += room;
    count->index_bytes += entry_index_bytes(entry->key_bytes);
    if (!entry_is_stored(entry))
        return NULL;
    count->queued_count++;
    if (entry_is_alive(entry)) {
        count->value_bytes += entry->size_bytes;
        count->entry_count++;
    }
    struct cache_key key = {entry->key, entry->key_bytes, entry->hash};
    if (room != round_up(entry->size_bytes, CACHE_UNIT_BYTES) ||
        entry_table_find(&entry->name_space->table, key) != entry)
        return "a stored entry lacks its room, or cannot be found";
    return NULL;
}

static const char *count_entries(const struct tenant_cache *own, struct cache_count *count)
{
    const struct entry_queue *queues[] = {&own->policy.probation, &own->policy.main,
                                          &own->unfinished};
    const struct cache_entry *entry;
    for (size_t i = 0; i < COUNT_OF(queues); i++) {
        TAILQ_FOREACH (entry, queues[i], in_queue) {
            const char *fault = count_entry(own, entry, count);
            if (fault)
                return fault;
        }
    }
    if (count->taken_bytes != own->taken_bytes || count->index_bytes != own->index_bytes ||
        count->value_bytes != own->value_bytes || count->queued_count != own->policy.count)
        return "a tenant's totals differ from its entries";
    return NULL;
}

static const char *check_page(struct tenant_cache *own, const struct cache_page *page)
{
    uint64_t used_bytes = 0;
    const struct fragment *fragment;
    LIST_FOREACH (fragment, &page->fragments, in_page) {
        uint64_t start = 2 * page->start + fragment->offset;
        const struct span *hole = span_set_last_before(&own->holes, start + fragment->size);
        if (fragment->offset + fragment->size > page->size || (hole && span_end(hole) > start))
            return "a fragment lies beyond its page, or on a hole";
        if (fragment->entry->state == ENTRY_GONE && fragment->entry->pins == 0)
            return "an entry that is gone keeps its room";
        used_bytes += fragment->size;
    }
    return used_bytes == page->used_bytes ? NULL : "a page miscounts its fragments";
}

static const char *check_pages(struct tenant_cache *own, uint64_t *leaving_count)
{
    uint64_t page_bytes = 0, used_bytes = 0;
    for (struct cache_page *page = page_after(own, NULL); page; page = page_after(own, page)) {
        const char *fault = check_page(own, page);
        if (fault)
            return fault;
        page_bytes += page->size;
        used_bytes += page->used_bytes;
        *leaving_count += page->is_leaving;
    }
    if (page_bytes != own->page_bytes || used_bytes + own->holes.total_bytes > page_bytes)
        return "a tenant's totals differ from its pages";
    return NULL;
}

const char *cache_check(struct ledger *ledger)
{
    const struct activity *activity = &ledger->activity;
    uint64_t page_bytes = 0, value_bytes = 0, entry_count = 0, leaving_count = 0;
    struct tenant_cache *own;
    LIST_FOREACH (own, &ledger->cache.tenants, in_cache) {
        struct cache_count count = {0};
        const char *fault = count_entries(own, &count);
        if (!fault)
            fault = check_pages(own, &leaving_count);
        if (fault)
            return fault;
        page_bytes += own->page_bytes;
        value_bytes += count.value_bytes;
        entry_count += count.entry_count;
    }
    if (page_bytes != activity->cache_reserved_bytes || value_bytes != activity->cache_bytes ||
        entry_count != activity->cache_entries || leaving_count != ledger->cache.leaving_count)
        return "the cache's counters differ from what it has";
    return page_bytes <= ledger->config.cache_bytes ? NULL : "the cache is over its limit";
}
