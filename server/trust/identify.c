#include "server/trust/identify.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

static gpupool_error *by_token(const struct tenant_config *config, struct guest_list *guests,
                               struct peer_text header, struct identified *out)
{
    if (header.size < strlen(BEARER) || strncasecmp(header.bytes, BEARER, strlen(BEARER)) != 0)
        return error_new(STATUS_UNAUTHENTICATED,
                         "the authorization header is not \"Bearer TOKEN\"");
    const char *start = header.bytes + strlen(BEARER), *end = header.bytes + header.size;
    while (start < end && *start == ' ')
        start++;
    while (start < end && end[-1] == ' ')
        end--;
    *out = (struct identified){.credential = credential_of(true, start, (size_t)(end - start))};
    out->tenant = tenant_config_find(config, out->credential);
    if (out->tenant)
        return NULL;
    out->host = guest_list_identify(guests, out->credential.hash, &out->guest);
    if (!out->host || !out->host->is_configured)
        return error_new(STATUS_UNAUTHENTICATED,
                         "the token is no tenant's on this server; it is wrong or was withdrawn");
    return NULL;
}

struct search {
    const struct tenant_config *config;
    const struct tenant_settings *found, *rival;
    struct credential credential;
    char first_name[128]; /* In printable ASCII. */
};

static void try_name(void *state, struct peer_text name)
{
    struct search *search = state;
    if (!search->first_name[0])
        for (size_t i = 0; i < min_u64(name.size, sizeof search->first_name - 1); i++)
            search->first_name[i] = isprint((unsigned char)name.bytes[i]) ? name.bytes[i] : '?';
    struct credential credential = credential_of(false, name.bytes, name.size);
    const struct tenant_settings *tenant = tenant_config_find(search->config, credential);
    if (tenant && !search->found) {
        search->found = tenant;
        search->credential = credential;
    } else if (tenant && tenant != search->found) {
        search->rival = tenant;
    }
}

gpupool_error *identify(const struct tenant_config *config, struct guest_list *guests,
                        struct evidence evidence, bool has_client_ca, struct identified *out)
{
    struct peer_text header = evidence.ops->authorization(evidence.call);
    if (header.bytes)
        return by_token(config, guests, header, out);

    struct search search = {.config = config};
    enum security security = SECURITY_PLAIN;
    if (has_client_ca)
        security =
            evidence.ops->security(evidence.call, (struct certificate_visitor){try_name, &search});
    if (security == SECURITY_PLAIN)
        return error_new(STATUS_UNAUTHENTICATED,
                         "this server needs a token, and the call has none");
    if (security == SECURITY_TLS)
        return error_new(
            STATUS_UNAUTHENTICATED,
            "this server needs a token or a client certificate, and the call has neither");
    if (!search.found)
        return error_new(STATUS_UNAUTHENTICATED,
                         "no name in the client certificate \"%s\" is a tenant's certificate_name",
                         search.first_name);
    if (search.rival)
        return error_new(STATUS_UNAUTHENTICATED,
                         "the client certificate has names of two tenants, %s and %s",
                         search.found->name, search.rival->name);
    *out = (struct identified){.tenant = search.found, .credential = search.credential};
    return NULL;
}

static void ignore_name(void *state, struct peer_text name)
{
    (void)state;
    (void)name;
}

gpupool_error *require_certificate(struct evidence evidence)
{
    struct certificate_visitor visitor = {ignore_name, NULL};
    if (evidence.ops->security(evidence.call, visitor) == SECURITY_TLS)
        return error_new(STATUS_UNAUTHENTICATED,
                         "this server needs a client certificate, and the call has none");
    return NULL;
}
