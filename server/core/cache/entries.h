/* An entry from its first byte to its end. model.h draws its states. */
#pragma once

#include "server/core/model.h"

/* Gives an unfinished one without any room, and a reference to it. */
gpupool_error *entry_begin(struct ledger *ledger, struct tenant_cache *own, const char *name_space,
                           struct cache_key key, uint64_t size_bytes, struct cache_entry **out);
/* Gives it a fragment after `last`, which is NULL for its first. */
gpupool_error *entry_extend(struct cache_entry *entry, struct fragment *last, struct interval where,
                            struct fragment **out);
/* Once all its bytes have landed. It is true if the key is present afterwards. If another put has
 * been faster, that one's value stays, and this entry is gone. */
bool entry_store(struct ledger *ledger, struct cache_entry *entry);

/* Ends one in any state but the last. The second also counts a stored one as evicted. */
void entry_remove(struct ledger *ledger, struct cache_entry *entry);
void entry_evict(struct ledger *ledger, struct cache_entry *entry);

static inline void entry_retain(struct cache_entry *entry)
{
    entry->references++;
}

/* One that is still unfinished ends with its reference. */
void entry_release(struct ledger *ledger, struct cache_entry *entry);

/* Only with a reference. While it is pinned, its fragments stay even if it is gone. */
static inline void entry_pin(struct cache_entry *entry)
{
    INVARIANT(entry->references > 0 && entry->state != ENTRY_GONE);
    entry->pins++;
}

void entry_unpin(struct ledger *ledger, struct cache_entry *entry);

/* One of a cleared namespace counts as gone before it is. */
static inline bool entry_is_alive(const struct cache_entry *entry)
{
    return entry->state != ENTRY_GONE && !entry->name_space->is_cleared;
}

static inline bool entry_is_stored(const struct cache_entry *entry)
{
    return entry->state == ENTRY_IN_PROBATION || entry->state == ENTRY_IN_MAIN;
}

/* About what an entry, and each further fragment, takes of the host's memory. */
static inline uint64_t entry_index_bytes(size_t key_bytes)
{
    return sizeof(struct cache_entry) + key_bytes + 48;
}

enum { FRAGMENT_INDEX_BYTES = sizeof(struct fragment) + 16 };
