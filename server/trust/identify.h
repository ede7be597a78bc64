/* Which tenant a call is from, going by its token or its certificate. */
#pragma once

#include "common/rpc/server.h"
#include "server/trust/roster.h"

/* A token decides if there is one, even a wrong one. The error is UNAUTHENTICATED. */
gpupool_error *identify(const struct roster *roster, const struct rpc_call *call,
                        bool has_client_ca, const struct roster_tenant **out);

/* For a server with a client CA and no tenants. Its unix sockets need no certificate. */
gpupool_error *require_certificate(const struct rpc_call *call);
