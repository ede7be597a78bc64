#include "client/dra/allocation.h"

#include "client/dra/json_path.h"
#include "common/text.h"

struct pool_name pool_name_of(const struct options *options, const char *device)
{
    struct pool_name name;
    (void)snprintf(name.text, sizeof name.text, "%s/%s", options->node_name, device);
    return name;
}

static gpupool_error *read_result(const struct options *options, const json_t *given,
                                  struct result *out)
{
    const char *device = json_text_at(given, "device"), *request = json_text_at(given, "request");
    const char *pool = json_text_at(given, "pool"), *share_id = json_text_at(given, "shareID");
    const char *size = json_text_at(given, "consumedCapacity.memory");
    if (!is_dns_label(device) || !request || !pool)
        return error_new(STATUS_PROTOCOL_ERROR, "a result lacks its request, pool or device");
    if (strcmp(pool, pool_name_of(options, device).text) != 0)
        return error_new(STATUS_NOT_FOUND, "the claim's pool %s is not on this node", pool);
    if (json_is_true(json_at(given, "adminAccess")))
        return error_new(STATUS_UNSUPPORTED, "gpupool does not grant adminAccess");
    if (!size)
        return error_new(STATUS_UNSUPPORTED, "the scheduler gave the claim no amount of memory; "
                                             "it needs the feature gate " FEATURE_GATE);
    if (!quantity_parse(size, &out->bytes))
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not an amount of memory", size);
    text_copy(out->device, sizeof out->device, device);
    text_copy(out->share_id, sizeof out->share_id, is_uid(share_id) ? share_id : "");
    /* A container names a request, and never one of its alternatives. */
    text_copy(out->request, sizeof out->request, request);
    out->request[strcspn(out->request, "/")] = '\0';
    return NULL;
}

gpupool_error *allocation_read(const struct options *options, const json_t *claim,
                               struct allocation *out)
{
    const json_t *results = json_at(claim, "status.allocation.devices.results"), *result;
    size_t i;
    out->count = 0;
    json_array_foreach (results, i, result) {
        if (!json_has_text(result, "driver", options->driver_name))
            continue;
        if (out->count == MAX_RESULTS)
            return error_new(STATUS_LIMIT_EXCEEDED, "the claim has more than %d results",
                             MAX_RESULTS);
        TRY(read_result(options, result, &out->results[out->count++]));
    }
    if (out->count == 0)
        return error_new(STATUS_NOT_FOUND, "the claim has not been given a device of %s",
                         options->driver_name);
    return NULL;
}
