/* Makes a tenant's token, for init and token. */
#pragma once

#include "common/error.h"

struct token {
    char text[80];   /* The secret, which the tenant keeps. */
    char sha256[65]; /* Its hash in hexadecimal, which goes into the daemon's config. */
};

gpupool_error *token_make(struct token *out);
