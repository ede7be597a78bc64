/* What the cache of one device consists of. It is part of the ledger, and under the same lock.
 *
 *   cache
 *    +-- tenant_cache, for each tenant that has used it
 *         +-- pages ---------------- fragments
 *         +-- namespaces --- entries ----^
 *
 * page       One whole extent, taken from the device heap's shared pool. No allocation counts it,
 *            so it is part of what the pool has cached, and of every figure of room. To give way,
 *            the cache evicts all that is on a page, and frees it like a block.
 * fragment   The part of a value that lies on one stretch of a page. Only the daemon touches
 * values, so they need not be contiguous, and hardly any room is lost between them. hole       Free
 * room on a page. It is not zero, but a value covers all that anyone can read of it.
 *
 * A page has one tenant's entries only. So a tenant that needs room within its pages evicts its
 * own, and fairness between tenants is a matter of who has how many pages.
 *
 *   unfinished ---> stored ---> gone
 *        +-----------------------^
 *
 * Only a stored entry is in its namespace's table, a queue and the journal. A put or a get that is
 * under way refers to its entry, but keeps only the struct. It keeps the memory only while it has
 * the entry pinned, which is for one piece. */
#pragma once

#include <sys/queue.h>

#include "common/base.h"
#include "common/span_set.h"
#include "server/journal/journal.h"

/* A fragment's size is a multiple of this. */
enum { CACHE_UNIT_BYTES = 64 };

struct cache_key {
    const void *bytes;
    size_t size;
    uint64_t hash; /* Of common/rendezvous.h. */
};

struct fragment {
    struct cache_entry *entry;
    struct cache_page *page;
    struct fragment *next; /* In its value. */
    uint32_t offset, size;
    LIST_ENTRY(fragment) in_page;
};

struct cache_page {
    struct tenant_cache *owner;
    struct allocation *block; /* In no tree. It is ready to be retired, so that cannot fail. */
    uint64_t start, size;     /* The block's. */
    uint64_t used_bytes, empty_since;
    bool is_leaving; /* It takes no new fragment, and goes when its last one does. */
    LIST_HEAD(, fragment) fragments;
    RB_ENTRY(cache_page) by_start;
};

enum entry_state { ENTRY_UNFINISHED, ENTRY_IN_PROBATION, ENTRY_IN_MAIN, ENTRY_GONE };

struct cache_entry {
    struct cache_entry *next_in_bucket;
    uint64_t hash;
    uint16_t key_bytes;
    uint8_t state;     /* An entry_state. */
    uint8_t use_count; /* See policy.h. */
    uint32_t size_bytes;
    uint32_t references, pins;
    struct cache_namespace *name_space; /* NULL once it is gone. */
    TAILQ_ENTRY(cache_entry) in_queue;
    struct record record;
    struct fragment first; /* It has no page until the entry has room. */
    uint8_t key[];
};

/* A hash table that grows and shrinks a bucket at a time, so no call pays for all of it. */
struct entry_table {
    struct cache_entry **buckets;
    size_t bucket_count, capacity;
    uint64_t entry_count;
};

struct cache_namespace {
    struct tenant_cache *owner;
    const char *name;
    uint64_t id; /* For lists. */
    struct entry_table table;
    uint64_t value_bytes; /* Of those in the table. */
    uint64_t references;  /* Its entries, the unfinished ones too. It goes with the last. */
    bool is_cleared;      /* It cannot be found or counted, and its entries are being evicted. */
    size_t swept_buckets;
    uint64_t serial;
    struct record record;
    RB_ENTRY(cache_namespace) by_name, by_id;
    LIST_ENTRY(cache_namespace) in_cleared;
};

TAILQ_HEAD(entry_queue, cache_entry);

/* Which of one tenant's entries goes next. */
struct policy {
    struct entry_queue probation, main;
    uint64_t probation_bytes, main_bytes, count;
    uint32_t *ghosts;
    size_t ghost_count; /* A power of two, or 0. */
};

struct tenant_cache {
    struct tenant_account *account;
    RB_HEAD(cache_pages, cache_page) pages;
    uint64_t page_bytes;
    struct span_set
        holes; /* At twice their page's start, so that none reaches into the next page. */

    RB_HEAD(namespaces_by_name, cache_namespace) by_name;
    RB_HEAD(namespaces_by_id, cache_namespace) by_id;
    LIST_HEAD(, cache_namespace) cleared;
    uint64_t namespace_count;

    struct policy policy;
    struct entry_queue unfinished;
    uint64_t value_bytes;   /* Of its namespaces. */
    uint64_t taken_bytes;   /* Of its entries' fragments. This is what counts against its quota. */
    uint64_t index_bytes;   /* About what they take of the host's memory. */
    uint64_t asks_again_at; /* For a page, after it was given none. */
    LIST_ENTRY(tenant_cache) in_cache;
};

/* All zero is empty. Its counters are in the ledger's activity. */
struct cache {
    LIST_HEAD(, tenant_cache) tenants;
    struct tenant_cache *largest; /* By its pages. */
    uint64_t holder_count;        /* The tenants that have any. */
    uint64_t leaving_count;       /* Of pages. */
    bool has_chores;              /* See yield.h. */
};
