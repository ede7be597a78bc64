/* Checks TLS files before they are used, to say what is wrong with one. */
#pragma once

#include "common/base.h"
#include "common/error.h"

struct pem {
    const char *path, *text;
};

/* Gives the wall time at which the first of the chain expires. */
gpupool_error *certificates_check_pair(struct pem chain, struct pem key, uint64_t *out_expires_at);

gpupool_error *certificates_check_authorities(struct pem authorities);
