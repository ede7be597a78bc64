#include "server/trust/access.h"

static struct tenant everyone = {
    .name = "default", .quota_bytes = NO_QUOTA, .is_configured = true, .may_map = true};

struct caller caller_of(const struct rpc_call *call)
{
    (void)call;
    return (struct caller){&everyone, ROLE_ADMIN};
}

struct tenant *access_tenants(struct access *access)
{
    (void)access;
    return &everyone;
}
