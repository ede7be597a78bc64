#include "server/node/leases.h"

#include "server/base/field_checks.h"

#define MAX_LISTED_MAPPING_BYTES MIB

gpupool_error *node_renew_leases(const struct caller *caller, const uint64_t *ids, size_t count,
                                 uint64_t out_lost_ids[MAX_BATCH_ITEMS], size_t *out_lost_count)
{
    TRY(check_count("lease ids", count, MAX_BATCH_ITEMS));
    size_t lost_count = 0;
    for (size_t i = 0; i < count; i++) {
        struct device *device = node_device_of(caller->node, ids[i]);
        struct ledger *ledger = device_enter(device);
        struct lease *lease = lease_find(ledger, caller_scope(caller), ids[i]);
        if (lease)
            lease_renew(ledger, lease);
        else
            out_lost_ids[lost_count++] = ids[i];
        device_leave(device);
    }
    *out_lost_count = lost_count;
    return NULL;
}

gpupool_error *node_report_usage(const struct caller *caller, uint64_t lease_id,
                                 uint64_t measured_bytes, uint64_t sequence,
                                 uint64_t *out_overrun_bytes)
{
    struct device *device = node_device_of(caller->node, lease_id);
    struct lease *lease = NULL;
    struct ledger *ledger = device_enter(device);
    gpupool_error *error = lease_require(ledger, caller_scope(caller), lease_id, &lease);
    if (!error)
        error = usage_report_submit(ledger, lease, measured_bytes, sequence);
    if (!error)
        *out_overrun_bytes = reservation_overrun_bytes(lease->reservation);
    device_leave(device);
    return error;
}

gpupool_error *node_release_lease(const struct caller *caller, uint64_t lease_id)
{
    struct device *device = node_device_of(caller->node, lease_id);
    node_end_closed_mappings(caller->node);
    struct ledger *ledger = device_enter(device);
    struct lease *lease = lease_find(ledger, caller_scope(caller), lease_id);
    if (lease)
        lease_end(ledger, lease);
    device_leave(device);
    return NULL;
}

/* ---- RevokeLease ---- */

static bool is_made_by(const struct mapping *mapping, uint64_t lease_id)
{
    return mapping->lease_id == lease_id || mapping->parent_lease_id == lease_id;
}

/* So that memory which several children map counts once. */
static bool is_last_made_by(const struct mapping *mapping, uint64_t lease_id)
{
    for (const struct mapping *later = LIST_NEXT(mapping, in_owners); later;
         later = LIST_NEXT(later, in_owners))
        if (is_made_by(later, lease_id))
            return false;
    return true;
}

static void count_mappings(const struct ledger *ledger, uint64_t lease_id,
                           void (*add_mapping)(struct reply *, const struct mapping_info *),
                           struct reply *reply, struct revocation *out)
{
    const struct mapping *mapping;
    LIST_FOREACH (mapping, &ledger->mappings, in_ledger) {
        if (!is_made_by(mapping, lease_id))
            continue;
        struct mapping_info info = describe_mapping(mapping);
        out->mapping_count++;
        if (is_last_made_by(mapping, lease_id))
            out->mapped_bytes += info.active_bytes;
        if (reply->size < MAX_LISTED_MAPPING_BYTES)
            add_mapping(reply, &info);
    }
}

static gpupool_error *revoke_lease(const struct caller *caller, struct ledger *ledger,
                                   uint64_t lease_id, struct revoke_visitors visitors,
                                   struct reply *reply)
{
    struct call_key key = caller_key(caller);
    struct receipt *receipt = NULL;
    struct lease *lease = NULL;
    TRY(lease_require(ledger, caller_scope(caller), lease_id, &lease));
    TRY(receipt_prepare(ledger, &key, &receipt));
    struct revocation revocation = {.held_bytes = lease->held_bytes};
    lease_lose(ledger, lease, LEASE_REVOKED,
               error_new(STATUS_LEASE_LOST, "it was revoked by an admin"));
    count_mappings(ledger, lease_id, visitors.add_mapping, reply, &revocation);
    visitors.add_revocation(reply, &revocation);
    receipt_issue(ledger, receipt, (struct iovec){reply->bytes, reply->size});
    return NULL;
}

gpupool_error *node_revoke_lease(const struct caller *caller, uint64_t lease_id,
                                 struct revoke_visitors visitors, struct reply *reply)
{
    struct device *device = node_device_of(caller->node, lease_id);
    INVARIANT(caller->role == ROLE_ADMIN);
    node_end_closed_mappings(caller->node);
    gpupool_error *error = revoke_lease(caller, device_enter(device), lease_id, visitors, reply);
    device_leave(device);
    return error;
}

/* ---- ListLeases ---- */

struct lease_listing {
    struct listing listing;
    lease_visitor *add_lease;
};

static void fill_page(struct page *page, struct device *device, const struct listing *listing)
{
    const struct lease_listing *own = CONTAINER_OF(listing, struct lease_listing, listing);
    for (;;) {
        const struct lease *lease = lease_after(&device->ledger, page->scope, page->last_id);
        if (!lease || !page_takes(page, lease->id))
            return;
        struct lease_info info = describe_lease(device, lease);
        own->add_lease(&page->reply, &info);
    }
}

void node_list_leases(const struct caller *caller, struct page_request page,
                      lease_visitor *add_lease)
{
    struct lease_listing own = {{.request = page, .fill = fill_page}, add_lease};
    page_serve(caller, &own.listing, sizeof own);
}
