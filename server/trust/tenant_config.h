/* The tenants of one config file: how each is known, and what it may do. */
#pragma once

#include <stdio.h>

#include "common/limits.h"
#include "server/base/ini_file.h"

/* As on the wire. */
enum role { ROLE_NOBODY, ROLE_OBSERVER, ROLE_USER, ROLE_ADMIN };

const char *role_name(enum role role);

/* A token, or a certificate's name. Both are kept as hashes, so that they are found in one way. */
struct credential {
    uint8_t hash[32];
    bool is_token;
};

struct credential credential_of(bool is_token, const char *text, size_t size);

struct tenant_settings {
    char name[MAX_TENANT_NAME_BYTES + 1];
    enum role role;
    uint64_t quota_bytes;
    bool may_map;

    int line;            /* Of its section. */
    unsigned given_keys; /* A bit for each key that the section has had. */
    size_t token_count, certificate_count;
};

struct tenant_config {
    struct tenant_settings tenants[MAX_TENANTS];
    size_t tenant_count;
    struct identity *identities;
    size_t identity_count;
};

/* One with a slash, which no config may have. */
gpupool_error *tenant_check_dynamic_name(const char *name);

/* A config starts zeroed, from malloc. Keys belong to the tenant that was added last. */
gpupool_error *tenant_config_add_tenant(struct tenant_config *config, const char *name, int line);
gpupool_error *tenant_config_set_key(struct tenant_config *config, const struct ini_entry *entry);
/* After the last key: checks that each tenant can be known. */
gpupool_error *tenant_config_finish(const struct tenant_config *config, const char *path,
                                    bool has_client_ca);
void tenant_config_free(struct tenant_config *config);

/* NULL if it is nobody's. The time taken does not tell how near a token is to any other. */
const struct tenant_settings *tenant_config_find(const struct tenant_config *config,
                                                 struct credential credential);

void tenant_config_print(const struct tenant_config *config, FILE *stream);
