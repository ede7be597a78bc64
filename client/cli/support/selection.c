#include "client/cli/support/selection.h"

#include <string.h>

#include "common/units.h"

struct iteration {
    struct cli *cli;
    device_visitor *visitor;
    void *context;
    bool has_found_device;
};

bool is_selected(const struct options *options, const gpupool_device_properties *properties)
{
    uint64_t index;
    if (!options->device)
        return true;
    if (parse_u64(options->device, &index))
        return index == properties->index;
    return strcasecmp(options->device, properties->uuid) == 0;
}

static int visit_server(const gpupool_server_info *server, void *context)
{
    struct iteration *iteration = context;
    struct cli *cli = iteration->cli;
    if (server->error)
        output_error(&cli->output, server->server, server->error);
    else
        cli->output.has_answer = true;

    for (size_t i = 0; i < server->device_count; i++) {
        if (!is_selected(&cli->options, server->devices[i]->properties))
            continue;
        iteration->has_found_device = true;
        struct visit visit = {cli, server, server->devices[i], iteration->context};
        gpupool_error *error = iteration->visitor(&visit);
        if (error)
            output_error(&cli->output, server->server, error);
        /* A role holds for the whole server, so its other devices would refuse too. */
        bool is_denied = error_is(error, STATUS_PERMISSION_DENIED);
        error_free(error);
        if (is_denied)
            break;
    }
    return 0;
}

void for_each_device(struct cli *cli, device_visitor *visitor, void *context)
{
    INVARIANT(cli->client);
    struct iteration iteration = {.cli = cli, .visitor = visitor, .context = context};
    gpupool_error *error = gpupool_list_servers(cli->client, visit_server, &iteration);
    if (!error && !iteration.has_found_device && cli->output.has_answer)
        error = error_new(STATUS_NOT_FOUND, "there is no device \"%s\"; see gpupool devices",
                          cli->options.device);
    output_failure(&cli->output, error);
}

gpupool_error *no_available_device(void)
{
    return error_new(STATUS_DEVICE_FAILED, "no device is available; see gpupool devices");
}
