/* Clearing a namespace of the cache on all servers.
 *
 * The call is in no session. One that comes late only drops entries, as an eviction may. */
#include <stdio.h>
#include <string.h>

#include "client/src/api/enter.h"
#include "client/src/fleet/fanout.h"

/* What an error's context has room for. */
enum { ADDRESSES_BYTES = 600 };

/* NULL if the server has confirmed. One that lacks the call has no cache. */
static const gpupool_error *failure_of(const struct answer *answer)
{
    return error_is(answer->error, STATUS_UNSUPPORTED) ? NULL : answer->error;
}

static gpupool_clear_info view_answer(const struct answer *answer)
{
    gpupool_clear_info info = {
        .struct_size = sizeof info, .server = answer->address, .error = failure_of(answer)};
    if (!answer->error) {
        const PbClearNamespaceResponse *reply = answer->replies[0];
        info.entry_count = reply->entry_count;
        info.size_bytes = reply->size_bytes;
    }
    return info;
}

static gpupool_error *require_confirmations(const struct fanout *fanout)
{
    char addresses[ADDRESSES_BYTES] = "";
    const gpupool_error *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < fanout->count; i++) {
        const struct answer *answer = &fanout->answers[i];
        if (!failure_of(answer))
            continue;
        size_t used = strlen(addresses);
        (void)snprintf(addresses + used, sizeof addresses - used, "%s%s", first ? ", " : "",
                       answer->address);
        if (!first)
            first = answer->error;
        count++;
    }
    if (!first)
        return NULL;
    return error_wrap(error_copy(first), "%zu of %zu servers did not confirm the clear (%s)", count,
                      fanout->count, addresses);
}

gpupool_error *gpupool_namespace_clear(gpupool_client *client, const char *name, const char *tenant,
                                       int (*visit)(const gpupool_clear_info *, void *),
                                       void *context)
{
    ENTER(client, name);
    if (!*name || strlen(name) > MAX_NAMESPACE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the namespace has %zu bytes, and must have from 1 to %d", strlen(name),
                         MAX_NAMESPACE_BYTES);
    PbClearNamespaceRequest request = pb_clear_namespace_request();
    request.name_space = (char *)name;
    if (tenant)
        request.tenant = (char *)tenant;
    struct rpc_unary call = UNARY(clear_namespace, &request, client->timeout);
    struct fanout fanout;
    gpupool_error *error = fanout_ask(client, ALL_SERVERS, &call, 1, &fanout);
    for (size_t i = 0; !error && visit && i < fanout.count; i++) {
        gpupool_clear_info info = view_answer(&fanout.answers[i]);
        if (visit(&info, context))
            break;
    }
    if (!error)
        error = require_confirmations(&fanout);
    fanout_destroy(&fanout);
    return error;
}
