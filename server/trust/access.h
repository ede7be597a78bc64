/* Who is calling, and which RPCs they may call. A handler only keeps a caller to what is its own.
 */
#pragma once

#include "common/rpc/server.h"
#include "server/core/tenant.h"

enum role { ROLE_NOBODY, ROLE_OBSERVER, ROLE_USER, ROLE_ADMIN };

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
