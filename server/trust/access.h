/* The tenants of a running daemon: which of them a call is from, how many calls each has in
 * progress, and the rights that outlast a call. Any thread may ask, and one may set the config. */
#pragma once

#include "server/trust/evidence.h"
#include "server/trust/guest_list.h"
#include "server/trust/tenant_config.h"

struct principal {
    struct tenant *tenant; /* NULL for nobody. */
    enum role role;
    struct guest guest;
};

struct access;

/* With `has_client_ca` and no tenants, a caller over TLS needs a certificate. */
gpupool_error *access_new(bool has_client_ca, struct access **out);
void access_free(struct access *access);

/* Whether this config can follow the present one. */
gpupool_error *access_check(const struct access *access, const struct tenant_config *config);

/* Judges new calls by a config that has passed the check, and that lasts until the next is set. */
void access_set_tenant_config(struct access *access, const struct tenant_config *config);

/* The first of all tenants that the daemon has ever had. They last until access_free. */
struct tenant *access_tenants(struct access *access);

/* The ledgers keep it up to date. */
struct guest_list *access_guests(struct access *access);
/* Whether it has no tenants, so that every caller is an admin. */
bool access_is_open(const struct access *access);

/* NULL if the daemon has never had one of that name. */
struct tenant *access_find_tenant(struct access *access, const char *name);
/* Finds the dynamic tenant of that name, or adds it. */
gpupool_error *access_require_dynamic_tenant(struct access *access, const char *name,
                                             struct tenant **out);

/* For a restore, before any call. A tenant that is neither in the config nor dynamic is added as
 * one that was removed if it `is_needed`, and otherwise *out is NULL. */
gpupool_error *access_restore_tenant(struct access *access, const char *name, bool is_needed,
                                     struct tenant **out);

/* The error is UNAUTHENTICATED. */
gpupool_error *access_identify(struct access *access, struct evidence evidence,
                               struct principal *out);

/* Counts a call against the limits of its tenant or, for NULL, of all strangers together. */
gpupool_error *access_begin_call(struct access *access, struct tenant *tenant, bool is_stream);
void access_end_call(struct access *access, struct tenant *tenant, bool is_stream);

/* A caller's right to map, for use after its call. It ends for good once the call's token or
 * certificate is withdrawn, or the tenant's role is lowered, or the tenant may not map. */
struct grant;

/* The principal is as the call was let in. */
gpupool_error *access_grant(struct access *access, struct evidence evidence,
                            struct principal principal, struct grant **out);
/* PERMISSION_DENIED once it has ended. */
gpupool_error *grant_check(const struct grant *grant);
/* Takes NULL. */
void grant_free(struct grant *grant);
