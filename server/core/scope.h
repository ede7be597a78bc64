/* Whose things a call may find. */
#pragma once

#include "server/core/tenant.h"

struct scope {
    const struct tenant *tenant; /* NULL for all of them. */
    uint64_t guest_id;           /* Not 0: of that tenant's leases, only this guest's. */
};

#define ALL_TENANTS ((struct scope){0})

static inline struct scope tenant_scope(const struct tenant *tenant)
{
    return (struct scope){tenant, 0};
}

/* For what a tenant has in common with its guests: its names and its cache. */
static inline bool scope_includes(struct scope scope, const struct tenant *owner)
{
    return !scope.tenant || scope.tenant == owner;
}

/* For what is one guest's, or with 0 no guest's. */
static inline bool scope_reaches(struct scope scope, const struct tenant *owner, uint64_t guest_id)
{
    return scope_includes(scope, owner) && (!scope.guest_id || scope.guest_id == guest_id);
}
