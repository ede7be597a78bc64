/* Tenants' shares of a device, their quotas, and leases' limits. */
#include <stdlib.h>

#include "common/units.h"
#include "server/core/trees.h"

struct share *share_find(const struct books *books, const struct tenant *tenant)
{
    struct share *share = SLIST_FIRST(&books->shares);
    while (share && share->tenant != tenant)
        share = SLIST_NEXT(share, in_books);
    return share;
}

gpupool_error *share_require(struct books *books, struct tenant *tenant, struct share **out)
{
    struct share *share = share_find(books, tenant);
    if (!share) {
        if (!(share = calloc(1, sizeof *share)))
            return error_no_memory();
        share->tenant = tenant;
        SLIST_INSERT_HEAD(&books->shares, share, in_books);
    }
    *out = share;
    return NULL;
}

static gpupool_error *refuse(struct books *books, struct share *share, struct holder subject,
                             gpupool_error *error)
{
    share->num_quota_refusals++;
    books->activity.num_quota_refusals++;
    return event_record(books, EVENT_REFUSED, subject, HEAP_DEVICE, error);
}

gpupool_error *share_check_quota(struct books *books, struct share *share, struct holder subject,
                                 uint64_t bytes)
{
    /* A quota that was lowered below the use does not take back what is reserved. */
    uint64_t quota = share->tenant->quota_bytes;
    if (bytes == 0 || quota == NO_QUOTA || range_fits(share->used_bytes, bytes, quota))
        return NULL;
    char holders[DESCRIBED_HOLDERS_BYTES];
    books_describe_holders(books, share->tenant, HEAP_DEVICE, holders, sizeof holders);
    return refuse(books, share, subject,
                  error_new(STATUS_QUOTA_EXCEEDED,
                            "%s more would pass the quota of tenant \"%s\" on device %u: it uses "
                            "%s of %s, names and reservations included%s",
                            format_size(bytes).text, share->tenant->name,
                            books->config.device_index, format_size(share->used_bytes).text,
                            format_size(quota).text, holders));
}

static gpupool_error *check_bound(struct books *books, const struct lease *lease,
                                  const struct lease *bound, uint64_t bytes)
{
    if (!bound->limit_bytes || range_fits(bound->held_bytes, bytes, bound->limit_bytes))
        return NULL;
    return refuse(books, lease->share, holder_of(lease, bytes),
                  error_new(STATUS_QUOTA_EXCEEDED,
                            "%s more would pass the limit of lease %" PRIu64 ": it holds %s of %s",
                            format_size(bytes).text, bound->id, format_size(bound->held_bytes).text,
                            format_size(bound->limit_bytes).text));
}

gpupool_error *lease_check_limit(struct books *books, struct lease *lease, uint64_t bytes)
{
    for (const struct lease *bound = lease; bound; bound = bound->parent)
        TRY(check_bound(books, lease, bound, bytes));
    return NULL;
}

gpupool_error *lease_check_hold(struct books *books, struct lease *lease,
                                const struct allocation *allocation)
{
    struct lease *head = head_of(lease);
    uint64_t bytes = usage_of(allocation).active_bytes;
    bool is_in_family = allocation->sharing ? family_has_hold(head, allocation->id)
                                            : head_of(allocation->lease) == head;
    if (lease != head)
        TRY(check_bound(books, lease, lease, bytes));
    return is_in_family ? NULL : check_bound(books, lease, head, bytes);
}
