/* Goes over the devices that a command is about. */
#include <string.h>

#include "client/cli/cli.h"

struct walk {
    struct cli *cli;
    visit_device *visit;
    bool has_found;
};

bool is_selected(const struct cli *cli, const gpupool_device_properties *properties)
{
    uint64_t index;
    if (!cli->device)
        return true;
    return parse_u64(cli->device, &index) ? index == properties->index
                                          : strcasecmp(cli->device, properties->uuid) == 0;
}

bool has_tenants(const gpupool_device_info *device)
{
    return device->tenant_count > 1 ||
           (device->tenant_count == 1 && (device->tenants[0]->quota_bytes != GPUPOOL_UNLIMITED ||
                                          strcmp(device->tenants[0]->tenant, "default") != 0));
}

static int visit_server(const gpupool_server_info *server, void *context)
{
    struct walk *walk = context;
    if (server->error)
        output_error(walk->cli, server->server, server->error);
    walk->cli->has_answer |= !server->error;
    for (size_t i = 0; i < server->device_count; i++) {
        if (!is_selected(walk->cli, server->devices[i]->properties))
            continue;
        walk->has_found = true;
        gpupool_error *error = walk->visit(walk->cli, server, server->devices[i]);
        if (error)
            output_error(walk->cli, server->server, error);
        /* A role holds for the whole server, so once is enough to say it. */
        bool is_denied = error_is(error, STATUS_PERMISSION_DENIED);
        gpupool_error_free(error);
        if (is_denied)
            break;
    }
    return 0;
}

void for_each_device(struct cli *cli, const char *const *headings, visit_device *visit)
{
    struct walk walk = {cli, visit, false};
    if (headings)
        output_headings(cli, headings);
    gpupool_error *error = gpupool_list_servers(cli->client, visit_server, &walk);
    if (!error && !walk.has_found && cli->has_answer)
        error = error_new(STATUS_NOT_FOUND, "there is no device \"%s\"; see gpupool devices",
                          cli->device);
    output_failure(cli, error);
}
