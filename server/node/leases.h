/* The operations on leases that exist. acquire.h grants them. */
#pragma once

#include "server/node/info.h"
#include "server/node/pages.h"

/* It gives the ids of those that have ended. */
gpupool_error *node_renew_leases(const struct caller *caller, const uint64_t *ids, size_t count,
                                 uint64_t out_lost_ids[MAX_BATCH_ITEMS], size_t *out_lost_count);

gpupool_error *node_report_usage(const struct caller *caller, uint64_t lease_id,
                                 uint64_t measured_bytes, uint64_t sequence,
                                 uint64_t *out_overrun_bytes);

/* A lease that is not there counts as released. It never fails. */
gpupool_error *node_release_lease(const struct caller *caller, uint64_t lease_id);

/* What a revoked lease held, and what its processes still have mapped. */
struct revocation {
    uint64_t held_bytes, mapping_count, mapped_bytes;
};

struct revoke_visitors {
    /* It is shown those mappings, for as long as the reply is small. */
    void (*add_mapping)(struct reply *reply, const struct mapping_info *mapping);
    void (*add_revocation)(struct reply *reply, const struct revocation *revocation);
};

gpupool_error *node_revoke_lease(const struct caller *caller, uint64_t lease_id,
                                 struct revoke_visitors visitors, struct reply *reply);

typedef void lease_visitor(struct reply *reply, const struct lease_info *lease);

void node_list_leases(const struct caller *caller, struct page_request page,
                      lease_visitor *add_lease);
