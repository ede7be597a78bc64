#include <stdlib.h>

#include "server/core/trees.h"

/* A lease with no more allocations than this is reclaimed as it ends. */
enum { RECLAIMED_AT_ONCE = 256 };

static gpupool_error *no_such_lease(const char *context, uint64_t id)
{
    return error_new(STATUS_LEASE_LOST,
                     "%sthere is no lease %" PRIu64 ": it expired, was released or never was",
                     context, id);
}

/* Sets the lease's parent and share. */
static gpupool_error *find_home(struct books *books, const struct lease_terms *terms,
                                struct lease *lease)
{
    if (!terms->parent_id)
        return share_require(books, terms->tenant, &lease->share);
    if (!(lease->parent = lease_find(books, terms->viewer, terms->parent_id)))
        return no_such_lease("the parent: ", terms->parent_id);
    if (lease->parent->parent)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "lease %" PRIu64 " is a child, and cannot be a parent too",
                         terms->parent_id);
    if (terms->tenant && terms->tenant != lease->parent->share->tenant)
        return error_new(STATUS_INVALID_ARGUMENT, "the parent is not a lease of tenant \"%s\"",
                         terms->tenant->name);
    lease->share = lease->parent->share;
    lease->reservation = lease->parent->reservation;
    return NULL;
}

static gpupool_error *admit(struct books *books, const struct lease_terms *terms,
                            struct lease *lease)
{
    TRY(books_require_working(books));
    TRY(find_home(books, terms, lease));
    struct tenant *tenant = lease->share->tenant;
    if (!tenant_charge(&tenant->leases, 1, MAX_LEASES))
        return event_record(books, EVENT_REFUSED, holder_of(lease, 0), HEAP_DEVICE,
                            error_new(STATUS_LIMIT_EXCEEDED,
                                      "there are %d leases, the limit; release one first",
                                      MAX_LEASES));
    gpupool_error *error = terms->reserve_bytes ? reservation_open(books, lease, terms) : NULL;
    tenant->leases -= error != NULL;
    return error;
}

gpupool_error *lease_acquire(struct books *books, const struct lease_terms *terms,
                             struct lease **out)
{
    struct lease *lease = malloc(sizeof *lease);
    if (!lease)
        return error_no_memory();
    *lease = (struct lease){.ttl = terms->ttl,
                            .deadline = books->now + terms->ttl,
                            .created_at = books->wall_now,
                            .labels = terms->labels,
                            .limit_bytes = terms->limit_bytes};
    gpupool_error *error = admit(books, terms, lease);
    if (error) {
        free(lease);
        return error;
    }

    labels_share(lease->labels);
    for (size_t i = 0; i < HEAP_COUNT; i++)
        lease->holdings[i].lease = lease;
    books->activity.leases_granted++;
    books->activity.live_leases++;
    lease->share->live_leases++;
    do
        lease->id = books_random_id(books);
    while (RB_INSERT(leases_by_id, &books->leases, lease));
    RB_INSERT(leases_by_deadline, &books->deadlines, lease);
    RB_INSERT(leases_in_share, &lease->share->leases, lease);
    if (lease->parent)
        LIST_INSERT_HEAD(&lease->parent->children, lease, in_parent);
    *out = lease;
    return NULL;
}

struct lease *lease_find(struct books *books, const struct tenant *viewer, uint64_t id)
{
    struct lease key;
    key.id = id;
    struct lease *lease = RB_FIND(leases_by_id, &books->leases, &key);
    return lease && viewer_sees(viewer, lease->share->tenant) ? lease : NULL;
}

struct lease *lease_after(struct books *books, const struct tenant *viewer, uint64_t id)
{
    struct lease key = {.id = add_ceiling(id, 1)};
    if (viewer == ANYONE)
        return RB_NFIND(leases_by_id, &books->leases, &key);
    struct share *share = share_find(books, viewer);
    return share ? RB_NFIND(leases_in_share, &share->leases, &key) : NULL;
}

gpupool_error *lease_require(struct books *books, const struct tenant *viewer, uint64_t id,
                             struct lease **out)
{
    TRY(books_require_working(books));
    struct lease *lease = lease_find(books, viewer, id);
    if (!lease)
        return no_such_lease("", id);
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

void lease_count_in(struct lease *lease, const struct allocation *allocation, bool is_added)
{
    struct holding *holding = &lease->holdings[allocation->spec.heap];
    struct holdings *ranking = lease->ended ? NULL : &lease->share->rankings[allocation->spec.heap];
    if (ranking && holding->usage.active_bytes)
        RB_REMOVE(holdings, ranking, holding);
    (is_added ? usage_add : usage_subtract)(&holding->usage, usage_of(allocation));
    if (!ranking)
        return;
    if (holding->usage.active_bytes)
        RB_INSERT(holdings, ranking, holding);

    uint64_t bytes = (is_added ? 1 : UINT64_MAX) * usage_of(allocation).active_bytes;
    lease->drawing_bytes += allocation->reservation && !allocation->sharing ? bytes : 0;
    lease->held_bytes += lease->parent ? bytes : 0;
    if (!allocation->sharing || !family_has_hold(head_of(lease), allocation->id))
        head_of(lease)->held_bytes += bytes;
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
        allocation_retire(books, lease->share, RB_MIN(allocations_in_lease, &lease->allocations));
    books->unreclaimed_count -= count;
}

static void retire_rest(struct books *books, struct lease *lease)
{
    retire_some(books, lease, lease_usage(lease).count);
    labels_drop(lease->labels);
    free(lease);
}

/* Counts all of its plain allocations as freed, without a look at any. */
static void discharge_plain(struct books *books, struct lease *lease)
{
    struct usage total = lease_usage(lease);
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        usage_subtract(&books->heaps[i].usage, lease->holdings[i].usage);
        if (lease->holdings[i].usage.active_bytes)
            RB_REMOVE(holdings, &lease->share->rankings[i], &lease->holdings[i]);
    }
    books->heaps[HEAP_DEVICE].outer_active_bytes -= lease->drawing_bytes;
    if (lease->reservation)
        lease->reservation->active_bytes -= lease->drawing_bytes;
    if (lease->parent)
        lease->parent->held_bytes -= total.active_bytes;
    lease->share->used_bytes -= total.active_bytes - lease->drawing_bytes;
    lease->share->tenant->allocations -= total.count;
    books->unreclaimed_count += total.count;
}

void lease_end(struct books *books, struct lease *lease)
{
    for (struct lease *child = LIST_FIRST(&lease->children), *next; child; child = next) {
        next = LIST_NEXT(child, in_parent);
        lease_lose(books, child, LEASE_LOST,
                   error_new(STATUS_LEASE_LOST, "its parent, lease %" PRIu64 ", ended", lease->id));
    }
    while (!LIST_EMPTY(&lease->drafts))
        name_delete(books, LIST_FIRST(&lease->drafts));
    while (!RB_EMPTY(&lease->holds))
        hold_drop(books, RB_ROOT(&lease->holds));
    discharge_plain(books, lease);
    if (lease->parent)
        LIST_REMOVE(lease, in_parent);
    else if (lease->reservation)
        reservation_end(books, lease->reservation);

    RB_REMOVE(leases_by_id, &books->leases, lease);
    RB_REMOVE(leases_by_deadline, &books->deadlines, lease);
    RB_REMOVE(leases_in_share, &lease->share->leases, lease);
    lease->ended = true;
    lease->parent = NULL;
    lease->reservation = NULL;
    books->activity.live_leases--;
    lease->share->live_leases--;
    lease->share->tenant->leases -= 1;
    if (lease_usage(lease).count <= RECLAIMED_AT_ONCE)
        retire_rest(books, lease);
    else
        STAILQ_INSERT_TAIL(&books->ended, lease, in_ended);
}

void lease_lose(struct books *books, struct lease *lease, enum lease_fate fate, gpupool_error *why)
{
    if (books->config.on_loss)
        books->config.on_loss(&books->config, lease, fate, why);
    error_free(event_record(books, EVENT_LEASE_LOST,
                            holder_of(lease, lease_usage(lease).active_bytes), HEAP_DEVICE, why));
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
