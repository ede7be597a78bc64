/* Asks the system's resolver for a name. getaddrinfo has no timeout, so it gets a thread. */
#pragma once

#include "common/address.h"

struct dns_result {
    gpupool_error *error;
    bool is_final; /* The addresses are known, even if there are none. */
    struct address *addresses;
    size_t count;
};

/* How the error of a look-up starts. */
#define DNS_FAILED "cannot look the name up"

/* Callers that ask for one name at the same time share a look-up. */
struct dns_lookup;
gpupool_error *dns_start(const struct address *name, struct dns_lookup **out);

/* NULL while it is under way. The result lasts until the release. */
const struct dns_result *dns_poll(const struct dns_lookup *lookup);

/* The same, but it waits until `deadline` at most. */
const struct dns_result *dns_wait(const struct dns_lookup *lookup, uint64_t deadline);

/* At any time; it does not wait. Takes NULL. */
void dns_release(struct dns_lookup *lookup);
