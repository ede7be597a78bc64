/* What of the cache must outlast a crash: every entry whose memory does, and that still fits. */
#include "tests/sim/cache.h"

enum { MOST_FRAGMENTS = 128 };

/* An entry as the last daemon that served had it. */
struct survivor {
    struct interval fragments[MOST_FRAGMENTS];
    size_t count;
    bool is_refused, is_evicted; /* By the daemon that is starting. */
};

static struct survivor survivors[CACHE_SLOTS];
static uint64_t former_budget_bytes, former_cache_bytes;
/* Of the starting daemon, or 0 until it has gone on to change the vault. */
static uint64_t evicted_count;

void cache_before_crash(void)
{
    struct ledger *ledger = &world.device->ledger;
    check_cache_entries(ledger);
    streams_cut_off();
    cache_evictions_reset();
    memset(cache_model.asks_again_at, 0, sizeof cache_model.asks_again_at);
    former_budget_bytes = world.heap_bytes[HEAP_DEVICE];
    former_cache_bytes = world.cache_bytes;
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++) {
        const struct cache_entry *entry = slot_entry(ledger, slot);
        struct survivor *survivor = &survivors[slot];
        survivor->count = 0;
        for (const struct fragment *part = entry ? &entry->first : NULL; part; part = part->next) {
            uint64_t start = allocation_address(ledger, part->page->block) + part->offset;
            EXPECT(survivor->count < MOST_FRAGMENTS);
            survivor->fragments[survivor->count++] = (struct interval){start, start + part->size};
        }
    }
}

static bool lies_in(size_t slot, struct interval where)
{
    const struct survivor *survivor = &survivors[slot];
    for (size_t i = 0; cache_model.values[slot].serial && i < survivor->count; i++)
        if (survivor->fragments[i].start < where.end && where.start < survivor->fragments[i].end)
            return true;
    return false;
}

void cache_lose_memory(struct interval served_at)
{
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++) {
        if (lies_in(slot, served_at)) {
            cache_model.values[slot] = (struct value){0};
            tally(ON_entry_lost_memory);
        }
    }
}

void cache_forget_restore(void)
{
    evicted_count = 0;
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++) {
        survivors[slot].is_refused = false;
        survivors[slot].is_evicted = false;
    }
}

void cache_note_refused_import(struct interval served_at)
{
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++)
        survivors[slot].is_refused |= lies_in(slot, served_at);
}

void cache_note_evicted_in_restore(size_t slot)
{
    EXPECT(cache_model.values[slot].serial && !survivors[slot].is_refused);
    survivors[slot].is_evicted = true;
}

bool cache_commit_losses(void)
{
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++) {
        evicted_count += survivors[slot].is_evicted;
        if (survivors[slot].is_refused || survivors[slot].is_evicted)
            cache_model.values[slot] = (struct value){0};
    }
    cache_model.evictions += evicted_count;
    return evicted_count > 0;
}

void cache_after_restore(struct ledger *ledger)
{
    if (ledger->failure[0]) {
        memset(cache_model.values, 0, sizeof cache_model.values);
#define ADOPT_TOTAL(name) cache_model.name = ledger->activity.cache_##name;
        CACHE_TOTALS(ADOPT_TOTAL)
    } else if (evicted_count) {
        EXPECT(world.heap_bytes[HEAP_DEVICE] < former_budget_bytes ||
               world.cache_bytes < former_cache_bytes);
        tally(ON_entry_gave_way_to_budget);
    }
    check_cache_entries(ledger);
    if (ledger->activity.cache_entries)
        tally(ON_entries_restored);
}
