/* What the cache should hold, by the rules of docs/cache.md. Which entry is evicted is the daemon's
 * choice, so the model is told of each eviction, and judges whether there was a reason for it. */
#pragma once

#include "tests/sim/clients.h"

#include "server/device/cache_batch.h"

/* All tenants use the same few. A slot is the number of one tenant's key in one namespace. */
enum { NAMESPACES = 2, KEYS = 12, TENANT_SLOTS = NAMESPACES * KEYS };
enum { CACHE_SLOTS = TENANTS * TENANT_SLOTS };

#define LARGEST_PAGE (8 * MIB)

/* Unlike a real client's, each put has other bytes, so it shows which one a get has found. */
struct value {
    uint64_t serial; /* 0 if there is none. */
    uint64_t size_bytes;
};

/* X(name): the counters that only grow, without their prefix. */
#define CACHE_TOTALS(X) \
    X(hits) X(misses) X(lookup_hits) X(lookup_misses) X(puts) X(failed_puts) X(evictions)

#define TOTAL_MEMBER(name) uint64_t name;
struct cache_model {
    struct value values[CACHE_SLOTS];
    uint64_t serial_count;
    uint64_t clear_counts[TENANTS * NAMESPACES]; /* For a slot's number over KEYS. */
    uint64_t kept_quotas[TENANTS];               /* The last that the tenant was seen within. */
    uint64_t asks_again_at[TENANTS];             /* After it was given no page. */
    CACHE_TOTALS(TOTAL_MEMBER)
};

extern struct cache_model cache_model;

static inline size_t tenant_of_slot(size_t slot)
{
    return slot / TENANT_SLOTS;
}

/* ---- cache_model.c ---- */

void cache_model_reset(void);

const char *slot_namespace(size_t slot);
struct cache_key slot_key(size_t slot);
size_t slot_of_entry(const struct cache_entry *entry);
/* The daemon's, or NULL. */
const struct cache_entry *slot_entry(const struct ledger *ledger, size_t slot);

/* Both are for that part of the value, at an address of the device. */
void value_store(struct value value, uint64_t offset, uint64_t size, uint64_t address);
void value_expect(struct value value, uint64_t offset, uint64_t size, uint64_t address);

/* What a tenant's entries count against its quota, and what that leaves for them. */
uint64_t cache_charged_bytes(size_t tenant);
uint64_t cache_allowed_bytes(size_t tenant);
uint64_t cache_page_bytes(size_t tenant);
/* An equal share of all pages, if that tenant is to have one. */
uint64_t cache_share_bytes(size_t tenant);

void check_cache_counters(const struct counters *real);
/* Every key, and every byte. */
void check_cache_entries(struct ledger *ledger);

/* ---- cache_calls.c: calls that take one hold of the lock ---- */

enum { BATCH_KEYS = 4 };

/* Mostly one that has a value, if any has. */
size_t pick_slot(void);
/* Chooses a batch's keys in the namespace of that slot. Its `keys` must have room for BATCH_KEYS.
 */
void pick_keys(struct cache_batch *batch, size_t slot, size_t slots[BATCH_KEYS]);

void step_find_keys(void);
void step_delete_keys(void);
void step_clear_namespace(void);
/* The one that begins with that slot. */
void clear_namespace(size_t first);

/* ---- cache_streams.c: puts and gets ---- */

void step_put(void);
void step_get(void);
/* A put that must succeed if there is room, while nothing else changes. */
void step_put_alone(void);
/* A client that had stalled goes on, or dies. */
void step_resume_stream(void);
/* All must have stalled. */
void streams_abandon(void);
/* For a crash. */
void streams_cut_off(void);

/* What the tenant's puts that are under way may take. */
uint64_t streams_unfinished_bytes(size_t tenant);
void streams_note_eviction(const struct cache_entry *unfinished);

/* The put for which the calling thread works, if any. */
struct put_at_work {
    bool exists;
    bool has_room;       /* Without evicting its own tenant's entries. */
    bool has_spare_room; /* Or anyone's. */
    size_t tenant;
};
struct put_at_work put_at_work(void);

/* ---- cache_evictions.c ---- */

void cache_evictions_reset(void);
/* A second passes, within which the cache must have given way to quotas and other processes. */
void step_settle_cache(void);

/* ---- cache_survivors.c: these go with those of survivors.h ---- */

void cache_before_crash(void);
void cache_lose_memory(struct interval served_at);
void cache_forget_restore(void);
void cache_note_refused_import(struct interval served_at);
void cache_note_evicted_in_restore(size_t slot);
/* This daemon goes on to change the vault. True if that costs any entry. */
bool cache_commit_losses(void);
void cache_after_restore(struct ledger *ledger);
