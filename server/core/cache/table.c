/* Linear hashing: a bucket is split in two, or two are joined, as the count of entries changes. */
#include "server/core/cache/table.h"

#include <stdlib.h>
#include <string.h>

#include "common/invariant.h"

enum { LONGEST_CHAIN = 32, CACHE_LINE_BYTES = 64 };

/* The least power of two that is at least the count. */
static size_t span_of(size_t bucket_count)
{
    return bucket_count <= 1 ? 1 : (size_t)1 << (64 - __builtin_clzll(bucket_count - 1));
}

static struct cache_entry **bucket_of(const struct entry_table *table, uint64_t hash)
{
    size_t span = span_of(table->bucket_count), index = hash & (span - 1);
    return &table->buckets[index < table->bucket_count ? index : index - span / 2];
}

static void push(struct entry_table *table, struct cache_entry *entry)
{
    struct cache_entry **bucket = bucket_of(table, entry->hash);
    entry->next_in_bucket = *bucket;
    *bucket = entry;
}

static void push_all(struct entry_table *table, struct cache_entry *chain)
{
    while (chain) {
        struct cache_entry *next = chain->next_in_bucket;
        push(table, chain);
        chain = next;
    }
}

static bool set_capacity(struct entry_table *table, size_t capacity)
{
    struct cache_entry **buckets = reallocarray(table->buckets, capacity, sizeof(void *));
    if (!buckets)
        return false;
    table->buckets = buckets;
    table->capacity = capacity;
    return true;
}

/* Without memory the chains just get longer. */
static void split_bucket(struct entry_table *table)
{
    if (table->bucket_count == table->capacity && !set_capacity(table, 2 * table->capacity))
        return;
    struct cache_entry **parent = bucket_of(table, table->bucket_count), *chain = *parent;
    *parent = NULL;
    table->buckets[table->bucket_count++] = NULL;
    push_all(table, chain);
}

static void join_buckets(struct entry_table *table)
{
    push_all(table, table->buckets[--table->bucket_count]);
    if (table->bucket_count < table->capacity / 4)
        (void)set_capacity(table, table->capacity / 2);
}

bool entry_table_init(struct entry_table *table)
{
    *table = (struct entry_table){
        .buckets = calloc(1, sizeof(void *)), .bucket_count = 1, .capacity = 1};
    return table->buckets != NULL;
}

void entry_table_destroy(struct entry_table *table)
{
    INVARIANT(table->entry_count == 0);
    free(table->buckets);
}

static struct cache_entry *find_from(struct cache_entry *entry, struct cache_key key)
{
    while (entry && (entry->hash != key.hash || entry->key_bytes != key.size ||
                     memcmp(entry->key, key.bytes, key.size) != 0))
        entry = entry->next_in_bucket;
    return entry;
}

struct cache_entry *entry_table_find(const struct entry_table *table, struct cache_key key)
{
    return find_from(*bucket_of(table, key.hash), key);
}

/* Where its key would be if it were the one that is sought. That may lie past its end. */
static void prefetch_entry(const struct cache_entry *entry, struct cache_key key)
{
    uintptr_t start = (uintptr_t)entry, end = start + offsetof(struct cache_entry, key) + key.size;
    for (uintptr_t line = round_down(start, CACHE_LINE_BYTES); entry && line < end;
         line += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)line);
}

/* All the searches take each step together, so that their waits for memory overlap. */
void entry_table_find_all(const struct entry_table *table, const struct cache_key *keys,
                          size_t count, struct cache_entry **out)
{
    for (size_t i = 0; i < count; i++)
        __builtin_prefetch(bucket_of(table, keys[i].hash));
    for (size_t i = 0; i < count; i++) {
        out[i] = *bucket_of(table, keys[i].hash);
        prefetch_entry(out[i], keys[i]);
    }
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (size_t i = 0; i < count; i++) {
            if (!out[i] || out[i]->hash == keys[i].hash)
                continue;
            out[i] = out[i]->next_in_bucket;
            prefetch_entry(out[i], keys[i]);
            has_moved = true;
        }
    }
    for (size_t i = 0; i < count; i++)
        out[i] = find_from(out[i], keys[i]);
}

void entry_table_add(struct entry_table *table, struct cache_entry *entry)
{
    push(table, entry);
    table->entry_count++;
    if (table->entry_count > table->bucket_count)
        split_bucket(table);
}

void entry_table_remove(struct entry_table *table, struct cache_entry *entry, bool keeps_buckets)
{
    struct cache_entry **link = bucket_of(table, entry->hash);
    while (*link != entry)
        link = &(*link)->next_in_bucket;
    *link = entry->next_in_bucket;
    SUBTRACT(table->entry_count, 1);
    while (!keeps_buckets && table->bucket_count > 2 * table->entry_count + 1)
        join_buckets(table);
}

struct cache_entry *entry_table_crowding(const struct entry_table *table, uint64_t hash)
{
    struct cache_entry *entry = *bucket_of(table, hash);
    for (size_t length = 1; entry && length < LONGEST_CHAIN; length++)
        entry = entry->next_in_bucket;
    return entry;
}
