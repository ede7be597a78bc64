/* GPUPOOL_LEASES: the leases under which this process takes its own. */
#pragma once

#include "client/src/base/state.h"

struct parents {
    uint64_t ids[MAX_POSSIBLE_PARENTS];
    size_t count;
};

/* Those on one server, or on any if it is NULL. */
gpupool_error *parents_on(const struct server *server, struct parents *out);
