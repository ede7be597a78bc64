#include "server/core/eviction.h"

#include "server/core/internal.h"

gpupool_error *evictable_begin(struct evictable *evictable)
{
    if (!tenant_charge(&evictable->account->tenant->evictable_allocations, evictable->count,
                       MAX_EVICTABLE_ALLOCATIONS))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the evictable allocations would pass the limit of %d; use fewer and "
                         "larger ones, or delete some",
                         MAX_EVICTABLE_ALLOCATIONS);
    return NULL;
}

void evictable_review(struct ledger *ledger, struct evictable *evictable, bool is_unused,
                      bool was_used)
{
    if (evictable->is_unused)
        RB_REMOVE(evictables, &ledger->evictables, evictable);
    if (was_used)
        evictable->last_use = ++ledger->use_count;
    if (is_unused)
        RB_INSERT(evictables, &ledger->evictables, evictable);
    if (is_unused != evictable->is_unused) {
        if (is_unused)
            evictable->account->unused_evictables++;
        else
            SUBTRACT(evictable->account->unused_evictables, 1);
        ledger->is_gain_stale = true;
    }
    evictable->is_unused = is_unused;
}

void evictable_end(struct ledger *ledger, struct evictable *evictable)
{
    evictable_review(ledger, evictable, false, false);
    SUBTRACT(evictable->account->tenant->evictable_allocations, evictable->count);
}

static bool could_draw(const struct alloc_batch *batch, const struct reservation *reservation)
{
    for (size_t i = 0; reservation && i < batch->count; i++)
        if (batch->items[i]->spec.heap == HEAP_DEVICE &&
            batch->items[i]->spec.size_bytes <= reservation->size_bytes)
            return true;
    return false;
}

gpupool_error *choice_init(struct ledger *ledger, struct demand demand, struct choice *out)
{
    struct lease *lease = NULL;
    *out = (struct choice){0};
    if (!demand.batch)
        return account_require(ledger, demand.terms->tenant, &out->account);
    TRY(lease_require(ledger, demand.batch->scope, demand.batch->lease_id, &lease));
    out->account = lease->account;
    out->is_confined = lease_is_confined(lease);
    if (could_draw(demand.batch, lease->reservation))
        out->reservation = lease->reservation;
    return NULL;
}

static bool is_of_use(const struct choice *choice, const struct allocation *allocation)
{
    if (is_in_live_reservation(allocation))
        return allocation->reservation == choice->reservation;
    return !allocation->spec.is_wrapped && !choice->is_confined;
}

/* The lacks that evicting it would help with. */
static unsigned lacks_helped(const struct choice *choice, const struct evictable *evictable)
{
    unsigned lacks = 0;
    for (size_t i = 0; i < evictable->count; i++) {
        const struct allocation *allocation = evictable->allocations[i];
        if (is_of_use(choice, allocation))
            lacks |= lack_of_memory(allocation->spec.heap);
    }
    if (lacks && evictable->account == choice->account)
        lacks |= LACK_OF_QUOTA;
    return lacks;
}

/* The lacks for which it is chosen. */
static unsigned lacks_served(const struct choice *choice, const struct evictable *evictable)
{
    unsigned lacks = 0;
    for (unsigned i = 0; i < LACK_COUNT; i++)
        if (evictable->last_use <= choice->last_uses[i])
            lacks |= 1U << i;
    if (lacks == 0)
        return 0;
    return lacks & lacks_helped(choice, evictable);
}

static struct evictable *after(struct ledger *ledger, struct evictable *previous)
{
    if (previous)
        return RB_NEXT(evictables, NULL, previous);
    return RB_MIN(evictables, &ledger->evictables);
}

struct evictable *choice_next(struct ledger *ledger, const struct choice *choice,
                              struct evictable *previous)
{
    struct evictable *next = after(ledger, previous);
    while (next && choice && !lacks_served(choice, next))
        next = after(ledger, next);
    return next;
}

size_t choice_count(struct ledger *ledger, const struct choice *choice)
{
    size_t count = 0;
    for (struct evictable *at = choice_next(ledger, choice, NULL); at;
         at = choice_next(ledger, choice, at))
        count++;
    return count;
}

static struct evictable *next_of_rest(struct ledger *ledger, const struct choice *choice,
                                      unsigned lacks, struct evictable *previous)
{
    struct evictable *next = after(ledger, previous);
    while (next && (lacks_served(choice, next) || !(lacks_helped(choice, next) & lacks)))
        next = after(ledger, next);
    return next;
}

size_t choice_count_rest(struct ledger *ledger, const struct choice *choice, unsigned lacks,
                         uint64_t before)
{
    size_t count = 0;
    for (struct evictable *at = next_of_rest(ledger, choice, lacks, NULL);
         at && at->last_use < before; at = next_of_rest(ledger, choice, lacks, at))
        count++;
    return count;
}

uint64_t choice_widen(struct ledger *ledger, struct choice *choice, unsigned lacks, size_t count)
{
    uint64_t last_use = 0;
    struct evictable *at = NULL;
    for (size_t i = 0; i < count; i++) {
        at = next_of_rest(ledger, choice, lacks, at);
        if (!at)
            break;
        last_use = at->last_use;
    }
    for (unsigned i = 0; i < LACK_COUNT; i++)
        if (lacks >> i & 1)
            choice->last_uses[i] = max_u64(choice->last_uses[i], last_use);
    return last_use;
}

/* The owner is told nothing of another tenant. */
static gpupool_error *explain(const struct choice *choice, struct demand demand,
                              const struct evictable *evictable)
{
    enum status status = STATUS_OUT_OF_MEMORY;
    if (lacks_served(choice, evictable) & LACK_OF_QUOTA)
        status = STATUS_QUOTA_EXCEEDED;
    if (evictable->account != choice->account)
        return error_new(status, "it gave way to another tenant");
    if (!demand.batch)
        return error_new(status, "it gave way to a reservation");
    return error_new(status, "it gave way to an allocation of lease %" PRIu64,
                     demand.batch->lease_id);
}

void choice_evict(struct ledger *ledger, const struct choice *choice, struct demand demand)
{
    for (struct evictable *at = choice_next(ledger, choice, NULL), *next; at; at = next) {
        next = choice_next(ledger, choice, at);
        INVARIANT(at->is_unused);
        ledger->activity.num_evictions++;
        for (size_t i = 0; i < at->count; i++)
            ledger->activity.evicted_bytes += usage_of(at->allocations[i]).active_bytes;
        at->evict(ledger, at, explain(choice, demand, at));
    }
}
