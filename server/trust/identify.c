#include "server/trust/identify.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define SCHEME "Bearer "

static gpupool_error *by_token(const struct roster *roster, struct rpc_text header,
                               const struct roster_tenant **out)
{
    if (header.size < strlen(SCHEME) || strncasecmp(header.bytes, SCHEME, strlen(SCHEME)) != 0)
        return error_new(STATUS_UNAUTHENTICATED,
                         "the authorization header is not \"Bearer TOKEN\"");
    const char *start = header.bytes + strlen(SCHEME), *end = header.bytes + header.size;
    while (start < end && *start == ' ')
        start++;
    while (start < end && end[-1] == ' ')
        end--;
    if (!(*out = roster_find_token(roster, start, (size_t)(end - start))))
        return error_new(STATUS_UNAUTHENTICATED,
                         "the token is no tenant's on this server; it is wrong or was withdrawn");
    return NULL;
}

struct search {
    const struct roster *roster;
    const struct roster_tenant *found, *rival;
    char first_name[128]; /* In printable ASCII. */
};

static void try_name(void *state, struct rpc_text name)
{
    struct search *search = state;
    if (!search->first_name[0])
        for (size_t i = 0; i < min_u64(name.size, sizeof search->first_name - 1); i++)
            search->first_name[i] = isprint((unsigned char)name.bytes[i]) ? name.bytes[i] : '?';
    const struct roster_tenant *tenant =
        roster_find_certificate(search->roster, name.bytes, name.size);
    if (tenant && search->found && tenant != search->found)
        search->rival = tenant;
    else if (tenant)
        search->found = tenant;
}

gpupool_error *identify(const struct roster *roster, const struct rpc_call *call,
                        bool has_client_ca, const struct roster_tenant **out)
{
    struct rpc_text header = rpc_call_header(call, "authorization");
    if (header.bytes)
        return by_token(roster, header, out);

    struct search search = {.roster = roster};
    enum rpc_security security =
        has_client_ca ? rpc_call_security(call, try_name, &search) : RPC_PLAIN;
    if (security == RPC_PLAIN)
        return error_new(STATUS_UNAUTHENTICATED,
                         "this server needs a token, and the call has none");
    if (security == RPC_TLS)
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
    *out = search.found;
    return NULL;
}

static void ignore_name(void *state, struct rpc_text name)
{
    (void)state, (void)name;
}

gpupool_error *require_certificate(const struct rpc_call *call)
{
    if (rpc_call_security(call, ignore_name, NULL) == RPC_TLS)
        return error_new(STATUS_UNAUTHENTICATED,
                         "this server needs a client certificate, and the call has none");
    return NULL;
}
