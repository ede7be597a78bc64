/* Looks a name up on a thread of its own, since getaddrinfo has no timeout. */
#pragma once

#include "common/address.h"

struct lookup_result {
    gpupool_error *error;
    bool is_final; /* The addresses are known, even if there are none. */
    struct address *addresses;
    size_t count;
};

struct lookup;
gpupool_error *lookup_start(const struct address *name, struct lookup **out);

/* NULL while it is under way. The result lasts until the release. */
const struct lookup_result *lookup_poll(const struct lookup *lookup);

/* At any time; it does not wait. Takes NULL. */
void lookup_release(struct lookup *lookup);
