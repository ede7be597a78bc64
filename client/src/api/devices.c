/* Finding devices, their properties, and the list of servers. */
#include <stdlib.h>

#include "client/src/api/enter.h"
#include "client/src/base/decode.h"
#include "client/src/base/struct_size.h"
#include "client/src/calls/call.h"
#include "client/src/calls/transport/channels.h"
#include "client/src/fleet/ordinals.h"
#include "client/src/fleet/server_view.h"
#include "client/src/memory/gpus.h"
#include "common/text.h"

gpupool_error *gpupool_device_count(gpupool_client *client, size_t *out)
{
    ENTER(client, out);
    return ordinals_count(client, out);
}

gpupool_error *gpupool_device_find(gpupool_client *client, const char *uuid_or_index, size_t *out)
{
    ENTER(client, uuid_or_index && out);
    char name[80];
    text_copy(name, sizeof name, uuid_or_index);
    return device_find(client, text_trim(name), out);
}

static gpupool_error *fetch_properties(struct known_device *device)
{
    struct device_name name = device_name_of(device);
    PbGetDevicePropertiesRequest request = pb_get_device_properties_request();
    PbGetDevicePropertiesResponse *reply = NULL;
    request.device = name.text;
    TRY(CALL(device->server, get_device_properties, &request, &reply));
    gpupool_error *error = NULL;
    if (reply->properties)
        decode_properties(device->server, reply->properties, &device->properties);
    else
        error = bad_reply(device->server, "has no properties");
    wire_free(reply);
    return error;
}

gpupool_error *gpupool_get_device_properties(gpupool_client *client, size_t device,
                                             gpupool_device_properties *out)
{
    ENTER(client, out);
    TRY(check_result(out));
    struct known_device known;
    gpupool_error *error = device_look_up(client, device, &known);
    if (!known.server)
        return error;
    if (!error)
        error = fetch_properties(&known);
    if (error)
        text_copy(known.properties.unavailable_reason, sizeof known.properties.unavailable_reason,
                  error->message);
    error_free(error);
    write_result(out, &known.properties, sizeof known.properties);
    return NULL;
}

gpupool_error *gpupool_list_servers(gpupool_client *client,
                                    int (*visit)(const gpupool_server_info *, void *),
                                    void *context)
{
    ENTER(client, visit);
    struct fanout fanout;
    bool stop = false;
    gpupool_error *error = ordinals_list_devices(client, ALL_SERVERS, VIEW_HOLDERS, &fanout);
    for (size_t i = 0; i < fanout.count && !error && !stop; i++) {
        gpupool_server_info *info = NULL;
        error = view_server(&fanout.answers[i], &info);
        if (!error)
            stop = visit(info, context) != 0;
        free(info);
    }
    fanout_destroy(&fanout);
    return error;
}

gpupool_error *gpupool_cuda_ordinal(const char *uuid, int32_t *out)
{
    ENTER(uuid, out);
    gpupool_error *error = gpu_find(uuid, out);
    if (error)
        return error_restate(error, STATUS_NOT_FOUND, "this process cannot use the GPU %s", uuid);
    return NULL;
}

gpupool_error *gpupool_get_transport(gpupool_client *client, size_t device, gpupool_transport *out)
{
    ENTER(client, out);
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    *out = channels_find_transport(name.server);
    return NULL;
}
