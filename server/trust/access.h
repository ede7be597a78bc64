/* Who is calling, and which RPCs they may call. A handler only keeps a caller to what is its own.
 */
#pragma once

#include "common/rpc/server.h"
#include "server/core/tenant.h"
#include "server/trust/roster.h"

struct caller {
    struct tenant *tenant; /* NULL for nobody. */
    enum role role;
};

struct access;

/* As it was when the call was let in. */
struct caller caller_of(const struct rpc_call *call);

/* The first of all tenants that the daemon has ever had. They last until it has closed its devices.
 */
struct tenant *access_tenants(struct access *access);

/* With `has_client_ca` and no tenants, a caller over TLS needs a certificate. */
gpupool_error *access_new(bool has_client_ca, struct access **out);
void access_free(struct access *access);

/* Makes it the guard of the server that is to have this config. */
gpupool_error *access_guard(struct access *access, struct rpc_server_config *config);

/* Whether the roster can follow the present one. */
gpupool_error *access_check(const struct access *access, const struct roster *roster);

/* Judges new calls by a roster that has passed the check, and that lasts until the next is set. */
void access_set_roster(struct access *access, const struct roster *roster);
