#include "server/core/cache/room.h"

#include "server/core/cache/entries.h"
#include "server/core/cache/pages.h"
#include "server/core/cache/yield.h"
#include "server/core/capacity.h"

enum { EVICTED_AT_ONCE = 512 };
#define ASKS_AGAIN_AFTER (250 * MILLISECOND)

/* A value is cut into about eight fragments at most, within these sizes. Smaller ones would waste
 * less room, but each costs a call of the driver. */
enum { FRAGMENTS_OF_A_VALUE = 8 };
#define SMALLEST_CUT_BYTES (4 * KIB)
#define LARGEST_CUT_BYTES (256 * KIB)

/* Holes that add up to this part of a tenant's pages, and still fit nothing, are too small. */
enum { FRAGMENTED_PART = 32 };

static uint64_t largest_page_bytes(const struct ledger *ledger)
{
    return LARGE_EXTENT_GRANULES * ledger->config.granule_bytes;
}

/* It would otherwise come to hold all the small extents that jobs may have. */
static uint64_t smallest_page_bytes(const struct ledger *ledger)
{
    if (ledger->config.saves_small_extents[HEAP_DEVICE] &&
        ledger->config.cache_bytes >= largest_page_bytes(ledger))
        return largest_page_bytes(ledger);
    return ledger->config.granule_bytes;
}

/* In whole pages. */
static uint64_t below_limit_bytes(const struct ledger *ledger)
{
    return round_down(
        subtract_floor(ledger->config.cache_bytes, ledger->activity.cache_reserved_bytes),
        smallest_page_bytes(ledger));
}

/* What no tenant has, and the cache may take. */
static uint64_t untaken_bytes(struct ledger *ledger)
{
    if (below_limit_bytes(ledger) == 0)
        return 0;
    return min_u64(below_limit_bytes(ledger),
                   subtract_floor(ledger_whole_bytes(ledger, HEAP_DEVICE),
                                  ledger->activity.cache_reserved_bytes));
}

static uint64_t equal_share_bytes(const struct ledger *ledger, const struct tenant_cache *own)
{
    return ledger->activity.cache_reserved_bytes /
           (ledger->cache.holder_count + (own->page_bytes ? 0 : 1));
}

bool cache_could_hold(struct ledger *ledger, struct tenant_cache *own, uint64_t size_bytes)
{
    uint64_t bytes = round_up(size_bytes, CACHE_UNIT_BYTES);
    if (ledger->failure[0] || bytes > cache_quota_bytes(own))
        return false;
    return bytes <= own->page_bytes || bytes <= own->page_bytes + untaken_bytes(ledger) ||
           bytes <= equal_share_bytes(ledger, own);
}

struct tenant_cache *cache_find_donor(struct ledger *ledger, struct tenant_cache *own)
{
    struct tenant_cache *largest = ledger->cache.largest;
    uint64_t page_bytes = largest_page_bytes(ledger);
    if (largest && largest->page_bytes >= equal_share_bytes(ledger, own) + page_bytes &&
        largest->page_bytes >= own->page_bytes + 2 * page_bytes)
        return largest;
    if (own->holes.total_bytes > max_u64(own->page_bytes / FRAGMENTED_PART, 2 * page_bytes))
        return own;
    return NULL;
}

void cache_note_refusal(struct ledger *ledger, struct tenant_cache *own)
{
    own->asks_again_at = ledger->now + ASKS_AGAIN_AFTER;
}

static bool could_get_page(struct ledger *ledger, struct tenant_cache *own)
{
    if (ledger->now < own->asks_again_at && own->policy.count > 0)
        return false;
    return untaken_bytes(ledger) > 0 || cache_find_donor(ledger, own);
}

static uint64_t least_cut_bytes(const struct cache_entry *entry)
{
    return min_u64(max_u64(entry->size_bytes / FRAGMENTS_OF_A_VALUE, SMALLEST_CUT_BYTES),
                   LARGEST_CUT_BYTES);
}

enum placing entry_find_room(struct ledger *ledger, struct cache_entry *entry,
                             struct fragment **last, uint64_t left_bytes, bool may_ask)
{
    struct tenant_cache *own = entry->name_space->owner;
    uint64_t most_bytes =
        min_u64(round_up(left_bytes, CACHE_UNIT_BYTES), largest_page_bytes(ledger));
    for (int count = 0; count < EVICTED_AT_ONCE; count++) {
        if (!cache_is_over_allowance(ledger, own, most_bytes)) {
            struct interval hole = hole_find(own, least_cut_bytes(entry), most_bytes);
            if (hole.start < hole.end) {
                gpupool_error *error = entry_extend(entry, *last, hole, last);
                error_free(error);
                return error ? PLACING_FAILED : PLACING_DONE;
            }
            if (cache_sweep_one(ledger, own))
                continue;
            if (may_ask && could_get_page(ledger, own))
                return PLACING_NEEDS_PAGE;
        }
        if (!cache_sweep_one(ledger, own) && !cache_evict_one(ledger, own))
            return PLACING_FAILED;
    }
    return PLACING_AGAIN;
}

/* ---- Getting pages ---- */

gpupool_error *cache_take_spares(struct ledger *ledger, struct tenant_cache *own, uint64_t bytes,
                                 uint64_t *out_taken_bytes)
{
    *out_taken_bytes = 0;
    while (*out_taken_bytes < bytes && !ledger->failure[0]) {
        struct interval extent =
            pool_find_spare(&ledger->heaps[HEAP_DEVICE].pool, smallest_page_bytes(ledger),
                            below_limit_bytes(ledger));
        struct cache_page *page = NULL;
        if (extent.start == extent.end)
            break;
        TRY(page_take(ledger, own, extent, &page));
        *out_taken_bytes += page->size;
    }
    return NULL;
}

gpupool_error *cache_plan_spares(struct ledger *ledger, uint64_t bytes, struct plan *out)
{
    uint64_t room =
        min_u64(round_down(ledger_room(ledger, HEAP_DEVICE), smallest_page_bytes(ledger)),
                below_limit_bytes(ledger));
    if (ledger->failure[0])
        room = 0;
    return plan_spares(&ledger->heaps[HEAP_DEVICE].pool,
                       min_u64(round_up(bytes, largest_page_bytes(ledger)), room), out);
}
