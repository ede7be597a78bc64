/* gpupool leases: lists the leases, and who holds them. */
#include <stdlib.h>

#include "client/cli/support/command.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/selection.h"
#include "common/units.h"

/* A lease has a reservation or a parent, never both. */
static void reservation_cell(struct table *table, const gpupool_lease_info *lease)
{
    struct formatted reserved = format_size(lease->reserve_bytes);
    if (lease->parent_lease_id) {
        table_cell(table, "parent=%" PRIu64, lease->parent_lease_id);
    } else if (lease->measured) {
        char *use = lease_use_text(lease);
        table_cell(table, "%s,used=%s", reserved.text, use);
        free(use);
    } else {
        const char *size = lease->reserve_bytes ? reserved.text : "";
        table_cell(table, "%s%s", size, lease->external ? ",external" : "");
    }
}

static int show_lease(const gpupool_lease_info *lease, void *context)
{
    const struct visit *visit = context;
    const gpupool_device_properties *device = visit->device->properties;
    if (visit->cli->output.is_json) {
        output_json(&visit->cli->output, lease_json(device, lease));
        return 0;
    }
    struct table *table = output_begin_row(&visit->cli->output, device->server);
    table_cell(table, "%u", device->index);
    table_cell(table, "%" PRIu64, lease->id);
    table_cell(table, "%s", format_size(lease->active_bytes).text);
    table_cell(table, "%" PRIu64, lease->allocation_count);
    table_cell(table, "%s", format_duration(lease->expires_in_ms * MILLISECOND).text);
    reservation_cell(table, lease);
    table_cell(table, "%s", lease->tenant);
    labels_cell(table, lease->labels, lease->label_count);
    return 0;
}

static gpupool_error *list_leases(struct visit *visit)
{
    return gpupool_list_leases(visit->cli->client, visit->device->device, show_lease, visit);
}

static int run_leases(struct cli *cli)
{
    output_begin(&cli->output, "leases");
    output_headings(&cli->output, (const char *[]){"DEVICE", "LEASE", "ACTIVE", "BLOCKS", "EXPIRES",
                                                   "RESERVATION", "TENANT", "LABELS", NULL});
    for_each_device(cli, list_leases, NULL);
    return output_end(&cli->output);
}

const struct command leases_command = {
    .name = "leases",
    .summary = "list the leases and who holds them",
    .flags = TAKES(DEVICE),
    .run = run_leases,
};
