/* The steps that find, delete and clear keys. */
#include "tests/sim/cache.h"

/* Mostly one that is present, if there is any. */
static size_t pick_present_slot(size_t first, size_t count)
{
    size_t start = below(count);
    for (size_t i = blunders(4) ? count : 0; i < count; i++)
        if (cache_model.values[first + (start + i) % count].serial)
            return first + (start + i) % count;
    return first + start;
}

size_t pick_slot(void)
{
    return pick_present_slot(0, CACHE_SLOTS);
}

void pick_keys(struct cache_batch *batch, size_t slot, size_t slots[BATCH_KEYS])
{
    bool is_put = batch->verb == CACHE_PUT;
    size_t first = slot - slot % KEYS;
    batch->tenant = &model.tenants[tenant_of_slot(first)].real;
    batch->name_space = slot_namespace(first);
    batch->count = world.is_scripted ? 2 : 1 + below(BATCH_KEYS);
    for (size_t i = 0; i < batch->count; i++) {
        slots[i] = is_put ? first + below(KEYS) : pick_present_slot(first, KEYS);
        batch->keys[i] = (struct batch_key){
            .key = slot_key(slots[i]), .device = world.device->cache_weight ? world.device : NULL};
    }
}

static void act_on_keys(enum cache_verb verb)
{
    struct batch_key keys[BATCH_KEYS];
    size_t slots[BATCH_KEYS] = {0};
    struct cache_batch batch = {.verb = verb, .keys = keys};
    pick_keys(&batch, pick_slot(), slots);
    cache_batch_begin(&batch);
    cache_batch_end(&batch);
    for (size_t i = 0; i < batch.count; i++) {
        struct value *value = &cache_model.values[slots[i]];
        EXPECT_EQUAL(keys[i].is_ok, value->serial != 0);
        if (value->serial)
            tally(verb == CACHE_FIND ? ON_find_key : ON_delete_key);
        if (verb == CACHE_DELETE)
            *value = (struct value){0};
        else if (keys[i].device)
            (*(value->serial ? &cache_model.lookup_hits : &cache_model.lookup_misses))++;
    }
}

void step_find_keys(void)
{
    act_on_keys(CACHE_FIND);
}

void step_delete_keys(void)
{
    act_on_keys(CACHE_DELETE);
}

void clear_namespace(size_t first)
{
    struct ledger *ledger = device_enter(world.device);
    struct cache_namespace *real =
        namespace_find(tenant_cache_find(ledger, &model.tenants[tenant_of_slot(first)].real),
                       slot_namespace(first));
    if (real) {
        namespace_clear(ledger, real);
        tally(ON_clear_namespace);
    }
    device_leave(world.device);
    memset(&cache_model.values[first], 0, KEYS * sizeof(struct value));
    cache_model.clear_counts[first / KEYS]++;
}

void step_clear_namespace(void)
{
    clear_namespace(pick_slot() / KEYS * KEYS);
}
