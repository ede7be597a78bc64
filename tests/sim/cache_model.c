/* The cache's keys and values, and how they compare with the daemon's. */
#include "common/rendezvous.h"
#include "tests/sim/cache.h"
#include "tests/sim/driver.h"

/* A value has so many runs of equal bytes, and none is zero. */
enum { STRIPES = 5 };

struct cache_model cache_model;

void cache_model_reset(void)
{
    cache_model = (struct cache_model){0};
}

/* ---- Keys ---- */

const char *slot_namespace(size_t slot)
{
    static const char *const names[NAMESPACES] = {"llama", "qwen"};
    return names[slot / KEYS % NAMESPACES];
}

/* Each key begins with all the shorter ones. */
struct cache_key slot_key(size_t slot)
{
    static const char bytes[MAX_CACHE_KEY_BYTES] = "key";
    size_t size = slot % KEYS == 0 ? sizeof bytes : slot % KEYS;
    return (struct cache_key){
        bytes, size, cache_key_hash(cache_namespace_seed(slot_namespace(slot)), bytes, size)};
}

size_t slot_of_entry(const struct cache_entry *entry)
{
    const struct tenant *tenant = entry->name_space->owner->account->tenant;
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++)
        if (&model.tenants[tenant_of_slot(slot)].real == tenant &&
            strcmp(slot_namespace(slot), entry->name_space->name) == 0 &&
            slot_key(slot).size == entry->key_bytes)
            return slot;
    fail("the cache has a key that nobody has put");
}

const struct cache_entry *slot_entry(const struct ledger *ledger, size_t slot)
{
    const struct cache_namespace *name_space = namespace_find(
        tenant_cache_find(ledger, &model.tenants[tenant_of_slot(slot)].real), slot_namespace(slot));
    return name_space ? entry_table_find(&name_space->table, slot_key(slot)) : NULL;
}

/* ---- Values ---- */

static struct run stripe_at(struct value value, uint64_t offset)
{
    uint64_t stripe_bytes = value.size_bytes / STRIPES + 1, stripe = offset / stripe_bytes;
    return (struct run){(stripe + 1) * stripe_bytes, (int)(1 + (value.serial * 7 + stripe) % 255)};
}

void value_store(struct value value, uint64_t offset, uint64_t size, uint64_t address)
{
    if (round_down(address, TIB) != driver.pool_bases[HEAP_DEVICE])
        fail("a value was put outside the device heap's shared pool");
    for (uint64_t done = 0, next; done < size; done = next) {
        struct run stripe = stripe_at(value, offset + done);
        next = min_u64(size, stripe.end - offset);
        memory_store(address + done, next - done, stripe.value);
    }
}

void value_expect(struct value value, uint64_t offset, uint64_t size, uint64_t address)
{
    for (uint64_t done = 0; done < size;) {
        struct run expected = stripe_at(value, offset + done);
        struct run actual = memory_load(address + done);
        if (actual.value != expected.value)
            fail("value %" PRIu64 " holds %d at offset %" PRIu64 ", not %d (%d is garbage)",
                 value.serial, actual.value, offset + done, expected.value, GARBAGE);
        done = min_u64(expected.end - offset, actual.end - address);
    }
}

/* ---- Sums ---- */

uint64_t cache_charged_bytes(size_t tenant)
{
    uint64_t bytes = 0;
    for (size_t slot = tenant * TENANT_SLOTS; tenant_of_slot(slot) == tenant; slot++)
        bytes += round_up(cache_model.values[slot].size_bytes, CACHE_UNIT_BYTES);
    return bytes;
}

/* By the daemon's account, since the model learns of an allocation only when it is answered. Each
 * step compares the two. */
uint64_t cache_allowed_bytes(size_t tenant)
{
    const struct tenant_account *account =
        account_find(&world.device->ledger, &model.tenants[tenant].real);
    return subtract_floor(model.tenants[tenant].quota_bytes, account ? account->used_bytes : 0);
}

uint64_t cache_page_bytes(size_t tenant)
{
    const struct tenant_cache *own =
        tenant_cache_find(&world.device->ledger, &model.tenants[tenant].real);
    return own ? own->page_bytes : 0;
}

uint64_t cache_share_bytes(size_t tenant)
{
    uint64_t total_bytes = cache_page_bytes(tenant), sharers = 1;
    for (size_t other = 0; other < TENANTS; other++) {
        if (other != tenant && cache_page_bytes(other)) {
            total_bytes += cache_page_bytes(other);
            sharers++;
        }
    }
    return total_bytes / sharers;
}

/* ---- Checks ---- */

/* Entries yield to an allocation at once, and to a new quota a little later. */
static void check_quota(size_t tenant)
{
    uint64_t quota_bytes = model.tenants[tenant].quota_bytes;
    uint64_t bytes = cache_charged_bytes(tenant), allowed_bytes = cache_allowed_bytes(tenant);
    if (bytes + streams_unfinished_bytes(tenant) <= allowed_bytes)
        cache_model.kept_quotas[tenant] = quota_bytes;
    else if (cache_model.kept_quotas[tenant] != quota_bytes)
        cache_model.kept_quotas[tenant] = NO_QUOTA;
    else if (bytes > allowed_bytes)
        fail("the entries of tenant%zu have taken it past its quota", tenant);
}

void check_cache_counters(const struct counters *real)
{
    uint64_t count = 0, bytes = 0;
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++) {
        count += cache_model.values[slot].serial != 0;
        bytes += cache_model.values[slot].size_bytes;
    }
    uint64_t limit_bytes =
        round_down(min_u64(world.cache_bytes, world.heap_bytes[HEAP_DEVICE]), GRANULE);
    EXPECT_EQUAL(real->cache_entries, count);
    EXPECT_EQUAL(real->cache_bytes, bytes);
    bool takes_keys = !model.has_failed && world.device->hang == HANG_NONE;
    EXPECT_EQUAL(real->cache_limit_bytes, takes_keys ? limit_bytes : 0);
    EXPECT_WITHIN(real->cache_reserved_bytes, bytes, min_u64(limit_bytes, real->cached_bytes));
#define CHECK_TOTAL(name) EXPECT_EQUAL(real->cache_##name, cache_model.name);
    CACHE_TOTALS(CHECK_TOTAL)
    for (size_t tenant = 0; tenant < TENANTS; tenant++)
        check_quota(tenant);
}

static void check_entry(struct ledger *ledger, const struct cache_entry *entry, struct value value)
{
    uint64_t offset = 0;
    EXPECT_EQUAL(entry->size_bytes, value.size_bytes);
    for (const struct fragment *fragment = &entry->first; fragment; fragment = fragment->next) {
        uint64_t size = min_u64(fragment->size, value.size_bytes - offset);
        value_expect(value, offset, size,
                     allocation_address(ledger, fragment->page->block) + fragment->offset);
        offset += size;
    }
    EXPECT_EQUAL(offset, value.size_bytes);
}

void check_cache_entries(struct ledger *ledger)
{
    for (size_t slot = 0; slot < CACHE_SLOTS; slot++) {
        const struct cache_entry *entry = slot_entry(ledger, slot);
        struct value value = cache_model.values[slot];
        if (entry && !value.serial)
            fail("the cache has an entry that was deleted, cleared, evicted or never stored");
        if (!entry && value.serial)
            fail("value %" PRIu64 " has gone from the cache without being evicted", value.serial);
        if (entry)
            check_entry(ledger, entry, value);
    }
}
