/* Makes a new certificate authority (CA), and a server's certificate that it signs. */
#pragma once

#include "client/cli/support/words.h"
#include "common/error.h"

enum { CERTIFICATE_YEARS = 10 };

/* PEM text, from malloc. */
struct certificates {
    char *ca, *ca_key, *server, *server_key;
};

/* The hosts have passed hosts_normalize. `out` starts as zeros, and must be freed after a failure
 * too. */
gpupool_error *certificates_make(const struct words *hosts, struct certificates *out);
void certificates_free(struct certificates *certificates);
