/* gpupool devices: lists the devices of all servers. */
#include <string.h>

#include "client/cli/support/command.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/selection.h"
#include "common/units.h"

/* Enough to tell devices apart, and --device takes it. */
enum { SHORT_UUID_BYTES = sizeof "GPU-12345678" - 1 };

/* Every GPU's name starts with its maker's, for which the table has no room. */
static const char *model_of(const gpupool_device_properties *properties)
{
    const char *maker = "NVIDIA ";
    if (strncmp(properties->name, maker, strlen(maker)) == 0)
        return properties->name + strlen(maker);
    return properties->name;
}

static gpupool_error *show_device(struct visit *visit)
{
    struct cli *cli = visit->cli;
    const gpupool_device_info *device = visit->device;
    const gpupool_device_properties *properties = device->properties;
    warn_if_unavailable(properties);
    if (cli->output.is_json) {
        output_json(&cli->output, device_json(visit->server, device));
        return NULL;
    }
    struct table *table = output_begin_row(&cli->output, visit->server->server);
    table_cell(table, "%u", properties->index);
    table_cell(table, "%.*s", SHORT_UUID_BYTES, *properties->uuid ? properties->uuid : "N/A");
    if (!cli->output.shows_servers)
        table_cell(table, "%s", format_size(properties->total_memory_bytes).text);
    if (properties->unavailable_reason[0]) {
        table_cell(table, "N/A");
        table_cell(table, "N/A");
        table_cell(table, "(unavailable) %s", model_of(properties));
    } else {
        table_cell(table, "%s", format_size(device->stats->available_bytes).text);
        table_cell(table, "%s", format_size(device->stats->reservable_bytes).text);
        table_cell(table, "%s", model_of(properties));
    }
    return NULL;
}

static int run_devices(struct cli *cli)
{
    static const char *const for_one_server[] = {"DEVICE",     "UUID", "TOTAL", "FREE",
                                                 "RESERVABLE", "NAME", NULL};
    /* TOTAL makes room for the servers' addresses. */
    static const char *const for_several[] = {"DEVICE", "UUID", "FREE", "RESERVABLE", "NAME", NULL};
    output_begin(&cli->output, "devices");
    cli->output.table.is_narrow = true;
    output_headings(&cli->output, cli->output.shows_servers ? for_several : for_one_server);
    for_each_device(cli, show_device, NULL);
    return output_end(&cli->output);
}

const struct command devices_command = {
    .name = "devices",
    .summary = "list the devices",
    .flags = TAKES(DEVICE),
    .run = run_devices,
};
