/* Which tenant a call is from, going by its token or its certificate. */
#pragma once

#include "server/trust/evidence.h"
#include "server/trust/guest_list.h"
#include "server/trust/tenant_config.h"

struct identified {
    const struct tenant_settings *tenant; /* It has this, or else the next two. */
    struct tenant *host;
    struct guest guest;
    struct credential credential; /* By which it was known. */
};

/* A token decides if there is one, even a wrong one. The error is UNAUTHENTICATED. */
gpupool_error *identify(const struct tenant_config *config, struct guest_list *guests,
                        struct evidence evidence, bool has_client_ca, struct identified *out);

/* For a server with a client CA and no tenants. Its unix sockets need no certificate. */
gpupool_error *require_certificate(struct evidence evidence);
