#include "server/trust/tenant_config.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/text.h"
#include "common/units.h"
#include "server/base/digest.h"
#include "server/core/tenant.h"

/* Every call is compared with them all. */
enum { MAX_IDENTITIES = 4096 };

struct identity {
    struct credential credential;
    size_t tenant_index;
    int line;
};

static const char *const role_names[] = {"nobody", "observer", "user", "admin"};

const char *role_name(enum role role)
{
    return role_names[role];
}

struct credential credential_of(bool is_token, const char *text, size_t size)
{
    struct credential credential = {.is_token = is_token};
    _Static_assert(sizeof credential.hash == SHA256_DIGEST_LENGTH, "it is a SHA-256");
    sha256(text, size, credential.hash);
    return credential;
}

static const struct identity *find(const struct tenant_config *config, struct credential wanted)
{
    const struct identity *found = NULL;
    for (size_t i = 0; i < config->identity_count; i++) {
        const struct credential *known = &config->identities[i].credential;
        if (known->is_token == wanted.is_token &&
            CRYPTO_memcmp(known->hash, wanted.hash, sizeof wanted.hash) == 0)
            found = &config->identities[i];
    }
    return found;
}

const struct tenant_settings *tenant_config_find(const struct tenant_config *config,
                                                 struct credential credential)
{
    const struct identity *found = find(config, credential);
    if (!found)
        return NULL;
    return &config->tenants[found->tenant_index];
}

static bool is_tenant_name(const char *name, const char *marks)
{
    for (const char *at = name; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr(marks, *at))
            return false;
    return *name && strlen(name) <= MAX_TENANT_NAME_BYTES;
}

gpupool_error *tenant_check_dynamic_name(const char *name)
{
    if (!is_tenant_name(name, "._-/"))
        return error_new(
            STATUS_INVALID_ARGUMENT,
            "\"%s\" is not a dynamic tenant's name; use up to %d ASCII letters, digits, "
            "dots, dashes, underscores and slashes",
            text_escaped(name).text, MAX_TENANT_NAME_BYTES);
    return NULL;
}

gpupool_error *tenant_config_add_tenant(struct tenant_config *config, const char *name, int line)
{
    if (!is_tenant_name(name, "._-"))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "\"%s\" is not a tenant's name; write [tenant NAME] with 1 to %d ASCII "
                         "letters, digits, dots, dashes and underscores",
                         name, MAX_TENANT_NAME_BYTES);
    for (size_t i = 0; i < config->tenant_count; i++)
        if (strcasecmp(config->tenants[i].name, name) == 0)
            return error_new(STATUS_INVALID_ARGUMENT, "tenant %s is already on line %d",
                             config->tenants[i].name, config->tenants[i].line);
    if (config->tenant_count == MAX_TENANTS)
        return error_new(STATUS_INVALID_ARGUMENT, "there may be at most %d tenants", MAX_TENANTS);
    struct tenant_settings *tenant = &config->tenants[config->tenant_count++];
    *tenant = (struct tenant_settings){
        .role = ROLE_USER, .quota_bytes = NO_QUOTA, .may_map = true, .line = line};
    text_copy(tenant->name, sizeof tenant->name, name);
    return NULL;
}

static struct tenant_settings *last_tenant(struct tenant_config *config)
{
    INVARIANT(config->tenant_count > 0);
    return &config->tenants[config->tenant_count - 1];
}

static gpupool_error *add_identity(struct tenant_config *config, struct credential credential,
                                   int line)
{
    const struct identity *twin = find(config, credential);
    if (twin)
        return error_new(STATUS_INVALID_ARGUMENT, "tenant %s already has this one, on line %d",
                         config->tenants[twin->tenant_index].name, twin->line);
    if (config->identity_count == MAX_IDENTITIES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "there may be at most %d tokens and certificate names", MAX_IDENTITIES);
    struct identity *all =
        reallocarray(config->identities, config->identity_count + 1, sizeof *all);
    if (!all)
        return error_no_memory();
    all[config->identity_count++] = (struct identity){credential, config->tenant_count - 1, line};
    config->identities = all;
    return NULL;
}

/* No error shows the value, which may be the token itself. */
static gpupool_error *set_token(struct tenant_config *config, const struct ini_entry *entry)
{
    struct credential token = {.is_token = true};
    size_t size = 0;
    if (!OPENSSL_hexstr2buf_ex(token.hash, sizeof token.hash, &size, entry->value, '\0') ||
        size != sizeof token.hash)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "expected the 64 hex digits of the token's SHA-256, and not the token");
    if (memcmp(token.hash, credential_of(true, "", 0).hash, sizeof token.hash) == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "this is the SHA-256 of an empty token");
    last_tenant(config)->token_count++;
    return add_identity(config, token, entry->line);
}

static gpupool_error *set_certificate_name(struct tenant_config *config,
                                           const struct ini_entry *entry)
{
    if (!*entry->value)
        return error_new(STATUS_INVALID_ARGUMENT, "the name is empty");
    last_tenant(config)->certificate_count++;
    return add_identity(config, credential_of(false, entry->value, strlen(entry->value)),
                        entry->line);
}

static gpupool_error *set_role(struct tenant_config *config, const struct ini_entry *entry)
{
    for (enum role role = ROLE_OBSERVER; role <= ROLE_ADMIN; role++) {
        if (strcasecmp(entry->value, role_name(role)) == 0) {
            last_tenant(config)->role = role;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not observer, user or admin",
                     entry->value);
}

static gpupool_error *set_quota(struct tenant_config *config, const struct ini_entry *entry)
{
    return parse_size(entry->value, &last_tenant(config)->quota_bytes);
}

static gpupool_error *set_map(struct tenant_config *config, const struct ini_entry *entry)
{
    return ini_parse_switch(entry->value, &last_tenant(config)->may_map);
}

gpupool_error *tenant_config_set_key(struct tenant_config *config, const struct ini_entry *entry)
{
    static const struct {
        const char *name;
        gpupool_error *(*set)(struct tenant_config *config, const struct ini_entry *entry);
        bool is_repeatable;
    } keys[] = {
        {"token_sha256", set_token, true}, {"certificate_name", set_certificate_name, true},
        {"role", set_role, false},         {"quota", set_quota, false},
        {"map", set_map, false},
    };
    struct tenant_settings *tenant = last_tenant(config);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (!ini_key_is(entry, keys[i].name))
            continue;
        unsigned bit = 1U << i;
        if ((tenant->given_keys & bit) && !keys[i].is_repeatable)
            return error_new(STATUS_INVALID_ARGUMENT, "%s is given twice", entry->key);
        tenant->given_keys |= bit;
        return error_wrap(keys[i].set(config, entry), "%s", entry->key);
    }
    return ini_unknown_key(entry,
                           "a tenant has token_sha256, certificate_name, role, quota and map");
}

gpupool_error *tenant_config_finish(const struct tenant_config *config, const char *path,
                                    bool has_client_ca)
{
    for (size_t i = 0; i < config->tenant_count; i++) {
        const struct tenant_settings *tenant = &config->tenants[i];
        if (tenant->token_count + tenant->certificate_count == 0)
            return error_new(STATUS_INVALID_ARGUMENT,
                             "%s:%d: tenant %s needs a token_sha256 or a certificate_name", path,
                             tenant->line, tenant->name);
    }
    for (size_t i = 0; i < config->identity_count && !has_client_ca; i++)
        if (!config->identities[i].credential.is_token)
            return error_new(STATUS_INVALID_ARGUMENT,
                             "%s:%d: certificate_name needs tls_client_ca in [server]", path,
                             config->identities[i].line);
    return NULL;
}

void tenant_config_free(struct tenant_config *config)
{
    if (config)
        free(config->identities);
    free(config);
}

void tenant_config_print(const struct tenant_config *config, FILE *stream)
{
    if (config->tenant_count == 0)
        (void)fputs("tenants: none, so every caller is an admin\n", stream);
    for (size_t i = 0; i < config->tenant_count; i++) {
        const struct tenant_settings *tenant = &config->tenants[i];
        char quota[32] = "none";
        if (tenant->quota_bytes != NO_QUOTA)
            text_copy(quota, sizeof quota, format_size(tenant->quota_bytes).text);
        (void)fprintf(stream,
                      "tenant %s: role %s, quota %s, map %s, tokens %zu, certificate names %zu\n",
                      tenant->name, role_name(tenant->role), quota, tenant->may_map ? "yes" : "no",
                      tenant->token_count, tenant->certificate_count);
    }
}
