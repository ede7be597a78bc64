/* gpupool trim: has each device give its cached memory back to the driver. */
#include "client/cli/support/command.h"
#include "client/cli/support/json.h"
#include "client/cli/support/selection.h"
#include "common/units.h"

static gpupool_error *trim_device(struct visit *visit)
{
    struct cli *cli = visit->cli;
    const gpupool_device_info *device = visit->device;
    uint64_t released_bytes = 0;
    TRY(gpupool_trim(cli->client, device->device, &released_bytes));
    if (cli->options.reset_peaks)
        TRY(gpupool_reset_peak_stats(cli->client, device->device));
    if (cli->output.is_json) {
        json_t *item = output_item(visit->server->server);
        set_number(item, "index", device->properties->index);
        set_text(item, "uuid", device->properties->uuid);
        set_number(item, "released_bytes", released_bytes);
        output_json(&cli->output, item);
    } else {
        struct table *table = output_begin_row(&cli->output, visit->server->server);
        table_cell(table, "%u", device->properties->index);
        table_cell(table, "%s", format_size(released_bytes).text);
    }
    return NULL;
}

static int run_trim(struct cli *cli)
{
    output_begin(&cli->output, "devices");
    output_headings(&cli->output, (const char *[]){"DEVICE", "RELEASED", NULL});
    for_each_device(cli, trim_device, NULL);
    return output_end(&cli->output);
}

const struct command trim_command = {
    .name = "trim",
    .summary = "give cached memory back to the driver",
    .flags = TAKES(DEVICE) | TAKES(RESET_PEAKS),
    .run = run_trim,
};
