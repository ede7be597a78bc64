#include "server/node/info.h"

struct allocation_info describe_spec(const struct device *device, uint64_t id,
                                     const struct allocation_spec *spec, const uint64_t *lease_id)
{
    return (struct allocation_info){
        .id = id,
        .active_bytes = spec_active_bytes(spec, device->backend->granule_bytes),
        .spec = spec,
        .device = device->backend->properties.uuid,
        .lease_ids = lease_id,
        .lease_count = 1,
    };
}

struct allocation_info describe_allocation(const struct device *device,
                                           const struct allocation *allocation,
                                           const uint64_t *lease_id)
{
    INVARIANT(holds_mutex(&device->lock));
    struct allocation_info info =
        describe_spec(device, allocation->id, &allocation->spec, lease_id);
    info.is_sealed = allocation->shared_owners && allocation->shared_owners->is_sealed;
    return info;
}

struct lease_info describe_lease(const struct device *device, const struct lease *lease)
{
    INVARIANT(holds_mutex(&device->lock));
    INVARIANT(lease->deadline >= device->ledger.now);
    struct usage usage = lease_usage(lease);
    struct lease_info info = {
        .id = lease->id,
        .parent_id = lease->parent ? lease->parent->id : 0,
        .device = device->backend->properties.uuid,
        .tenant = lease->account->tenant->name,
        .labels = lease->labels,
        .ttl = lease->ttl,
        .expires_in = lease->deadline - device->ledger.now,
        .created_at = lease->created_at,
        .active_bytes = usage.active_bytes,
        .requested_bytes = usage.requested_bytes,
        .allocation_count = usage.count,
        .key = lease->key,
        .has_token = lease->token != NULL,
        .limit_bytes = lease->token ? lease_reserve_bytes(lease) : lease->limit_bytes,
        .reserve_bytes = lease_reserve_bytes(lease),
    };
    if (info.reserve_bytes) {
        const struct reservation *reservation = lease->reservation;
        info.is_external = reservation->is_external;
        info.drawn_bytes = reservation_drawn_bytes(reservation);
        info.is_measured = reservation->report.lapses_at != 0;
        info.used_bytes = reservation->report.used_bytes;
        if (info.is_measured)
            info.uncertain_bytes = reservation->guess_limit_bytes;
    }
    return info;
}

struct mapping_info describe_mapping(const struct mapping *mapping)
{
    return (struct mapping_info){.allocation_id = mapping->allocation->id,
                                 .active_bytes = mapping->allocation->block.size,
                                 .lease_id = mapping->lease_id,
                                 .labels = mapping->labels};
}
