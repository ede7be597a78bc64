/* The operation that grants a lease, with or without a reservation. */
#pragma once

#include "server/node/caller.h"
#include "server/node/info.h"

struct acquire_request {
    const char *request_id, *device, *tenant, *key;
    struct iovec token_hash;
    uint64_t ttl; /* 0 for the default. */
    uint64_t reserve_bytes, limit_bytes;
    bool is_external;

    uint64_t parent_id;
    /* Without a parent_id, the first of these that is on the device becomes the parent. */
    const uint64_t *possible_parent_ids;
    size_t possible_parent_count;

    /* A count above MAX_LABELS is refused before any label is read. */
    const struct label *labels;
    size_t label_count;

    void (*add_lease)(struct reply *reply, const struct lease_info *lease, const struct node *node);
};

/* A repeat is given the very bytes of the original's reply. */
void node_acquire_lease(const struct caller *caller, const struct acquire_request *request);
