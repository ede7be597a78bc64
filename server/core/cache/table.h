/* A namespace's entries by their keys. */
#pragma once

#include "server/core/cache/model.h"

/* False without host memory. */
bool entry_table_init(struct entry_table *table);
void entry_table_destroy(struct entry_table *table);

struct cache_entry *entry_table_find(const struct entry_table *table, struct cache_key key);
/* The same for many keys, whose waits for memory then overlap. */
void entry_table_find_all(const struct entry_table *table, const struct cache_key *keys,
                          size_t count, struct cache_entry **out);

/* Neither can fail. The key must be new. */
void entry_table_add(struct entry_table *table, struct cache_entry *entry);
/* A table that `keeps_buckets` can be emptied bucket by bucket. */
void entry_table_remove(struct entry_table *table, struct cache_entry *entry, bool keeps_buckets);

/* The hash is no secret, so a client could fill one bucket and slow everyone down. This gives an
 * entry that should make way for one with that hash, or NULL. */
struct cache_entry *entry_table_crowding(const struct entry_table *table, uint64_t hash);
