#include <stdlib.h>

#include "server/core/trees.h"

/* A lease with no more allocations than this is reclaimed as it ends. */
enum { RECLAIMED_AT_ONCE = 256 };

static gpupool_error *require_working(const struct books *books)
{
    if (books->failure[0])
        return error_new(STATUS_DEVICE_FAILED, "device %u is unavailable: %s",
                         books->config.device_index, books->failure);
    return NULL;
}

gpupool_error *lease_acquire(struct books *books, uint64_t ttl, struct labels *labels,
                             struct lease **out)
{
    TRY(require_working(books));
    struct lease *lease = malloc(sizeof *lease);
    if (!lease)
        return error_no_memory();
    if (!account_charge(&books->config.account->leases, 1, MAX_LEASES)) {
        free(lease);
        return event_record(books, EVENT_REFUSED, (struct holder){.labels = labels}, HEAP_DEVICE,
                            error_new(STATUS_LIMIT_EXCEEDED,
                                      "there are %d leases, the limit; release one first",
                                      MAX_LEASES));
    }
    *lease = (struct lease){
        .ttl = ttl, .deadline = books->now + ttl, .created_at = books->wall_now, .labels = labels};
    for (size_t i = 0; i < HEAP_COUNT; i++)
        lease->holdings[i].lease = lease;
    books->activity.leases_granted++;
    books->activity.live_leases++;
    do
        lease->id = books_random_id(books);
    while (RB_INSERT(leases_by_id, &books->leases, lease));
    RB_INSERT(leases_by_deadline, &books->deadlines, lease);
    *out = lease;
    return NULL;
}

struct lease *lease_find(struct books *books, uint64_t id)
{
    struct lease key = {.id = id};
    return RB_FIND(leases_by_id, &books->leases, &key);
}

struct lease *lease_after(struct books *books, uint64_t id)
{
    struct lease key = {.id = add_ceiling(id, 1)};
    return RB_NFIND(leases_by_id, &books->leases, &key);
}

gpupool_error *lease_require(struct books *books, uint64_t id, struct lease **out)
{
    TRY(require_working(books));
    struct lease *lease = lease_find(books, id);
    if (!lease)
        return error_new(STATUS_LEASE_LOST,
                         "there is no lease %" PRIu64 ": it expired, was released or never was",
                         id);
    *out = lease;
    return NULL;
}

struct usage lease_usage(const struct lease *lease)
{
    struct usage total = {0};
    for (size_t i = 0; i < HEAP_COUNT; i++)
        usage_add(&total, lease->holdings[i].usage);
    return total;
}

void lease_renew(struct books *books, struct lease *lease)
{
    RB_REMOVE(leases_by_deadline, &books->deadlines, lease);
    lease->deadline = books->now + lease->ttl;
    RB_INSERT(leases_by_deadline, &books->deadlines, lease);
}

static void retire_some(struct books *books, struct lease *lease, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        allocation_retire(books, RB_MIN(allocations_in_lease, &lease->allocations));
    books->unreclaimed_count -= count;
}

static void retire_rest(struct books *books, struct lease *lease)
{
    retire_some(books, lease, lease_usage(lease).count);
    labels_drop(lease->labels);
    free(lease);
}

void lease_end(struct books *books, struct lease *lease)
{
    RB_REMOVE(leases_by_id, &books->leases, lease);
    RB_REMOVE(leases_by_deadline, &books->deadlines, lease);
    lease->ended = true;
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        usage_subtract(&books->heaps[i].usage, lease->holdings[i].usage);
        if (lease->holdings[i].usage.count)
            RB_REMOVE(holdings, &books->heaps[i].ranking, &lease->holdings[i]);
    }
    uint64_t count = lease_usage(lease).count;
    books->activity.live_leases--;
    books->config.account->leases -= 1;
    books->config.account->allocations -= count;

    books->unreclaimed_count += count;
    if (count <= RECLAIMED_AT_ONCE)
        retire_rest(books, lease);
    else
        STAILQ_INSERT_TAIL(&books->ended, lease, in_ended);
}

void lease_lose(struct books *books, struct lease *lease, gpupool_error *why)
{
    struct holder subject = {lease->id, lease_usage(lease).active_bytes, lease->labels};
    error_free(event_record(books, EVENT_LEASE_LOST, subject, HEAP_DEVICE, why));
    lease_end(books, lease);
}

void lease_reclaim(struct books *books, uint64_t most)
{
    for (struct lease *lease; most && (lease = STAILQ_FIRST(&books->ended));) {
        uint64_t count = lease_usage(lease).count;
        if (count > most) {
            retire_some(books, lease, most);
            return;
        }
        STAILQ_REMOVE_HEAD(&books->ended, in_ended);
        retire_rest(books, lease);
        most -= count;
    }
}
