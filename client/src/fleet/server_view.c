#include "client/src/fleet/server_view.h"

#include <stdlib.h>

#include "client/src/base/decode.h"
#include "client/src/fleet/dns_names.h"

gpupool_error *view_server(const struct answer *answer, gpupool_server_info **out)
{
    size_t count = 0;
    if (!answer->error)
        count = answer->reply->n_devices;
    gpupool_server_info *info =
        malloc(sizeof *info + count * (sizeof(struct device_view) + sizeof(void *)));
    if (!info)
        return error_no_memory();
    struct device_view *views = (void *)(info + 1);
    const gpupool_device_info **list = (void *)&views[count];
    *info =
        (gpupool_server_info){.struct_size = sizeof *info,
                              .server = answer->address,
                              .error = answer->error,
                              .node_name = "",
                              .server_version = "",
                              .tenant = "",
                              .vault_shortfall = "",
                              .dns_name = "",
                              .local = answer->server && address_is_local(answer->server->address)};
    if (answer->server && answer->server->dns_name)
        info->dns_name = answer->server->dns_name->address.host;
    for (size_t i = 0; i < count; i++) {
        view_device(&views[i], answer->server, answer->reply->devices[i]);
        views[i].info.device = answer->ordinals[i];
        list[i] = &views[i].info;
    }
    if (!answer->error) {
        info->node_name = answer->reply->node_name;
        info->server_version = answer->reply->server_version;
        info->instance_id = answer->reply->instance_id;
        info->tenant = answer->reply->tenant;
        info->role = answer->reply->role;
        info->is_guest = answer->reply->is_guest != 0;
        info->has_vault = answer->reply->has_vault != 0;
        info->vault_shortfall = answer->reply->vault_shortfall;
        info->devices = list;
        info->device_count = count;
    }
    *out = info;
    return NULL;
}
