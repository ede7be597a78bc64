/* What several operations tell an adapter's visitors about the ledger. A visitor may run with a
 * device's lock held, and what it is shown lasts only until it returns. A `device` is a UUID. */
#pragma once

#include "server/device/device.h"
#include "server/node/reply.h"

struct allocation_info {
    uint64_t id, active_bytes;
    const struct allocation_spec *spec;
    const char *device;
    const uint64_t *lease_ids;
    size_t lease_count;
    bool is_sealed;
};

typedef void allocation_visitor(struct reply *reply, const struct allocation_info *allocation);

/* As one lease sees it. The first needs no lock. */
struct allocation_info describe_spec(const struct device *device, uint64_t id,
                                     const struct allocation_spec *spec, const uint64_t *lease_id);
struct allocation_info describe_allocation(const struct device *device,
                                           const struct allocation *allocation,
                                           const uint64_t *lease_id);

struct lease_info {
    uint64_t id, parent_id;
    const char *device, *tenant, *key;
    const struct labels *labels;
    uint64_t ttl, expires_in, created_at;
    uint64_t active_bytes, requested_bytes, allocation_count, limit_bytes;
    /* All zero without a reservation of its own. */
    uint64_t reserve_bytes, drawn_bytes, used_bytes, uncertain_bytes;
    bool is_external, is_measured, has_token;
};

struct lease_info describe_lease(const struct device *device, const struct lease *lease);

struct mapping_info {
    uint64_t allocation_id, active_bytes, lease_id;
    const struct labels *labels;
};

struct mapping_info describe_mapping(const struct mapping *mapping);

enum { MAX_HOLDERS = 5 };

/* The biggest users of a heap that the caller may see. */
struct holders_info {
    struct holder_summary leases[MAX_HOLDERS];
    struct unheld_name names[MAX_HOLDERS];
    size_t lease_count, name_count;
};
