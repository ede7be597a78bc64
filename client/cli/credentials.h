/* New certificates and tokens, in memory. */
#pragma once

#include "client/cli/cli.h"

enum { CERTIFICATE_YEARS = 10 };

/* PEM text, from malloc. */
struct certificates {
    char *ca, *ca_key, *server, *server_key;
};

/* Checks that a certificate can name the host, and puts it in one spelling, in place. */
gpupool_error *host_normalize(char **host);

/* A new CA, and from it a server's certificate for normalized hosts. */
gpupool_error *certificates_make(const struct words *hosts, struct certificates *out);
void certificates_free(struct certificates *certificates);

struct token {
    char text[80], sha256[65];
};

gpupool_error *token_make(struct token *out);
