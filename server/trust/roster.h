/* The tenants of one config file: how each is known, and what it may do. */
#pragma once

#include <stdio.h>

#include "common/limits.h"
#include "server/ini_file.h"

/* As on the wire. */
enum role { ROLE_NOBODY, ROLE_OBSERVER, ROLE_USER, ROLE_ADMIN };

const char *role_name(enum role role);

struct roster_tenant {
    char name[MAX_TENANT_NAME_BYTES + 1];
    enum role role;
    uint64_t quota_bytes;
    bool may_map;

    int line;
    unsigned given_keys;
    size_t token_count, certificate_count;
};

struct roster {
    struct roster_tenant tenants[MAX_TENANTS];
    size_t tenant_count;
    struct identity *identities;
    size_t identity_count;
};

/* A roster starts zeroed, from malloc. Keys belong to the tenant that was added last. */
gpupool_error *roster_add_tenant(struct roster *roster, const char *name, int line);
gpupool_error *roster_set_key(struct roster *roster, const struct ini_entry *entry);
/* After the last key: checks that each tenant can be known. */
gpupool_error *roster_finish(const struct roster *roster, const char *path, bool has_client_ca);
void roster_free(struct roster *roster);

/* NULL if it is nobody's. The time taken does not tell how near a token is to any other. */
const struct roster_tenant *roster_find_token(const struct roster *roster, const char *token,
                                              size_t size);
const struct roster_tenant *roster_find_certificate(const struct roster *roster, const char *name,
                                                    size_t size);

void roster_print(const struct roster *roster, FILE *stream);
