/* Draining a server. */
#include "client/src/api/enter.h"
#include "client/src/base/encode.h"
#include "client/src/base/struct_size.h"
#include "client/src/calls/call.h"
#include "client/src/fleet/ordinals.h"

gpupool_error *gpupool_drain(gpupool_client *client, size_t device, uint64_t duration_ms,
                             uint32_t force, gpupool_drain_info *out)
{
    ENTER(client, out);
    TRY(check_result(out));
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    PbDuration duration = pb_duration(from_milliseconds(duration_ms));
    PbDrainRequest request = pb_drain_request();
    PbDrainResponse *reply = NULL;
    request.duration = &duration;
    request.force = force != 0;
    TRY(CALL(name.server, drain, &request, &reply));
    gpupool_drain_info info = {.struct_size = sizeof info,
                               .stopping = reply->stopping != 0,
                               .lease_count = reply->lease_count,
                               .name_count = reply->name_count};
    wire_free(reply);
    write_result(out, &info, sizeof info);
    return NULL;
}
