#include "server/trust/roster.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/tenant.h"
#include "server/digest.h"

/* Every call is compared with them all. */
enum { MAX_IDENTITIES = 4096 };

/* A certificate's name is kept as its hash too, so that both kinds are found in one way. */
struct identity {
    uint8_t hash[SHA256_DIGEST_LENGTH];
    bool is_token;
    size_t tenant_index;
    int line;
};

static const char *const role_names[] = {"nobody", "observer", "user", "admin"};

const char *role_name(enum role role)
{
    return role_names[role];
}

static struct identity identity_of(bool is_token, const char *text, size_t size)
{
    struct identity identity = {.is_token = is_token};
    sha256(text, size, identity.hash);
    return identity;
}

static const struct identity *find(const struct roster *roster, struct identity wanted)
{
    const struct identity *found = NULL;
    for (size_t i = 0; i < roster->identity_count; i++) {
        const struct identity *identity = &roster->identities[i];
        if (identity->is_token == wanted.is_token &&
            CRYPTO_memcmp(identity->hash, wanted.hash, sizeof wanted.hash) == 0)
            found = identity;
    }
    return found;
}

const struct roster_tenant *roster_find_token(const struct roster *roster, const char *token,
                                              size_t size)
{
    const struct identity *found = find(roster, identity_of(true, token, size));
    return found ? &roster->tenants[found->tenant_index] : NULL;
}

const struct roster_tenant *roster_find_certificate(const struct roster *roster, const char *name,
                                                    size_t size)
{
    const struct identity *found = find(roster, identity_of(false, name, size));
    return found ? &roster->tenants[found->tenant_index] : NULL;
}

static bool is_tenant_name(const char *name)
{
    for (const char *at = name; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("._-", *at))
            return false;
    return *name && strlen(name) <= MAX_TENANT_NAME_BYTES;
}

gpupool_error *roster_add_tenant(struct roster *roster, const char *name, int line)
{
    if (!is_tenant_name(name))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "\"%s\" is not a tenant's name; write [tenant NAME] with 1 to %d ASCII "
                         "letters, digits, dots, dashes and underscores",
                         name, MAX_TENANT_NAME_BYTES);
    for (size_t i = 0; i < roster->tenant_count; i++)
        if (strcasecmp(roster->tenants[i].name, name) == 0)
            return error_new(STATUS_INVALID_ARGUMENT, "tenant %s is already on line %d",
                             roster->tenants[i].name, roster->tenants[i].line);
    if (roster->tenant_count == MAX_TENANTS)
        return error_new(STATUS_INVALID_ARGUMENT, "there may be at most %d tenants", MAX_TENANTS);
    struct roster_tenant *tenant = &roster->tenants[roster->tenant_count++];
    *tenant = (struct roster_tenant){
        .role = ROLE_USER, .quota_bytes = NO_QUOTA, .may_map = true, .line = line};
    text_copy(tenant->name, sizeof tenant->name, name);
    return NULL;
}

static struct roster_tenant *last_tenant(struct roster *roster)
{
    return &roster->tenants[roster->tenant_count - 1];
}

static gpupool_error *add_identity(struct roster *roster, struct identity identity, int line)
{
    const struct identity *twin = find(roster, identity);
    if (twin)
        return error_new(STATUS_INVALID_ARGUMENT, "tenant %s already has this one, on line %d",
                         roster->tenants[twin->tenant_index].name, twin->line);
    if (roster->identity_count == MAX_IDENTITIES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "there may be at most %d tokens and certificate names", MAX_IDENTITIES);
    struct identity *all =
        reallocarray(roster->identities, roster->identity_count + 1, sizeof *all);
    if (!all)
        return error_no_memory();
    identity.tenant_index = roster->tenant_count - 1;
    identity.line = line;
    all[roster->identity_count++] = identity;
    roster->identities = all;
    return NULL;
}

/* No error shows the value, which may be the token itself. */
static gpupool_error *set_token(struct roster *roster, const struct ini_entry *entry)
{
    struct identity identity = {.is_token = true};
    size_t size = 0;
    if (!OPENSSL_hexstr2buf_ex(identity.hash, sizeof identity.hash, &size, entry->value, '\0') ||
        size != sizeof identity.hash)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "expected the 64 hex digits of the token's SHA-256, and not the token");
    if (memcmp(identity.hash, identity_of(true, "", 0).hash, sizeof identity.hash) == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "this is the SHA-256 of an empty token");
    last_tenant(roster)->token_count++;
    return add_identity(roster, identity, entry->line);
}

static gpupool_error *set_certificate_name(struct roster *roster, const struct ini_entry *entry)
{
    if (!*entry->value)
        return error_new(STATUS_INVALID_ARGUMENT, "the name is empty");
    last_tenant(roster)->certificate_count++;
    return add_identity(roster, identity_of(false, entry->value, strlen(entry->value)),
                        entry->line);
}

static gpupool_error *set_role(struct roster *roster, const struct ini_entry *entry)
{
    for (enum role role = ROLE_OBSERVER; role <= ROLE_ADMIN; role++) {
        if (strcasecmp(entry->value, role_name(role)) == 0) {
            last_tenant(roster)->role = role;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not observer, user or admin",
                     entry->value);
}

static gpupool_error *set_quota(struct roster *roster, const struct ini_entry *entry)
{
    return parse_size(entry->value, &last_tenant(roster)->quota_bytes);
}

static gpupool_error *set_map(struct roster *roster, const struct ini_entry *entry)
{
    return ini_parse_switch(entry->value, &last_tenant(roster)->may_map);
}

gpupool_error *roster_set_key(struct roster *roster, const struct ini_entry *entry)
{
    static const struct {
        const char *name;
        gpupool_error *(*set)(struct roster *roster, const struct ini_entry *entry);
        bool is_repeatable;
    } keys[] = {
        {"token_sha256", set_token, true}, {"certificate_name", set_certificate_name, true},
        {"role", set_role, false},         {"quota", set_quota, false},
        {"map", set_map, false},
    };
    struct roster_tenant *tenant = last_tenant(roster);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (!ini_key_is(entry, keys[i].name))
            continue;
        if (tenant->given_keys >> i & 1 && !keys[i].is_repeatable)
            return error_new(STATUS_INVALID_ARGUMENT, "%s is given twice", entry->key);
        tenant->given_keys |= 1U << i;
        return error_wrap(keys[i].set(roster, entry), "%s", entry->key);
    }
    return ini_unknown_key(entry,
                           "a tenant has token_sha256, certificate_name, role, quota and map");
}

gpupool_error *roster_finish(const struct roster *roster, const char *path, bool has_client_ca)
{
    for (size_t i = 0; i < roster->tenant_count; i++) {
        const struct roster_tenant *tenant = &roster->tenants[i];
        if (tenant->token_count + tenant->certificate_count == 0)
            return error_new(STATUS_INVALID_ARGUMENT,
                             "%s:%d: tenant %s needs a token_sha256 or a certificate_name", path,
                             tenant->line, tenant->name);
    }
    for (size_t i = 0; i < roster->identity_count && !has_client_ca; i++)
        if (!roster->identities[i].is_token)
            return error_new(STATUS_INVALID_ARGUMENT,
                             "%s:%d: certificate_name needs tls_client_ca in [server]", path,
                             roster->identities[i].line);
    return NULL;
}

void roster_free(struct roster *roster)
{
    if (roster)
        free(roster->identities);
    free(roster);
}

void roster_print(const struct roster *roster, FILE *stream)
{
    if (roster->tenant_count == 0)
        (void)fputs("tenants: none, so every caller is an admin\n", stream);
    for (size_t i = 0; i < roster->tenant_count; i++) {
        const struct roster_tenant *tenant = &roster->tenants[i];
        (void)fprintf(
            stream, "tenant %s: role %s, quota %s, map %s, tokens %zu, certificate names %zu\n",
            tenant->name, role_name(tenant->role),
            tenant->quota_bytes == NO_QUOTA ? "none" : format_size(tenant->quota_bytes).text,
            tenant->may_map ? "yes" : "no", tenant->token_count, tenant->certificate_count);
    }
}
