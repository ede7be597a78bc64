/* What a listener knows of a connection's TLS, as evidence of who is calling. */
#pragma once

#include "common/rpc/server.h"
#include "server/trust/evidence.h"

/* The state is a struct certificate_visitor. */
static inline void pass_name_on(void *state, struct rpc_text name)
{
    const struct certificate_visitor *visitor = state;
    visitor->visit_name(visitor->state, (struct peer_text){name.bytes, name.size});
}

static inline enum security decode_security(enum rpc_security security)
{
    switch (security) {
    case RPC_PLAIN:
        return SECURITY_PLAIN;
    case RPC_TLS_WITH_CERTIFICATE:
        return SECURITY_TLS_WITH_CERTIFICATE;
    default:
        return SECURITY_TLS;
    }
}
