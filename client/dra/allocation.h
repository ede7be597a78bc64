/* What the scheduler has given a claim on this node. */
#pragma once

#include <jansson.h>

#include "client/dra/options.h"
#include "client/dra/spelling.h"

#define FEATURE_GATE "DRAConsumableCapacity"
enum { MAX_RESULTS = 32 }; /* Kubernetes' own limit. */

struct allocation {
    struct result {
        char request[LABEL_BYTES], device[LABEL_BYTES];
        char share_id[UID_BYTES]; /* Or empty. */
        uint64_t bytes;
    } results[MAX_RESULTS];
    size_t count;
};

/* The pool that has this device alone. */
struct pool_name {
    char text[SUBDOMAIN_BYTES];
};
struct pool_name pool_name_of(const struct options *options, const char *device);

/* From a ResourceClaim. GPUPOOL_NOT_FOUND if it has nothing of this driver's on this node. */
gpupool_error *allocation_read(const struct options *options, const json_t *claim,
                               struct allocation *out);
