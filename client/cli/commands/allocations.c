/* gpupool allocations: lists the allocations of all leases, or of one. */
#include <stdlib.h>

#include "client/cli/support/command.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/json.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/units.h"

static json_t *allocation_json(const gpupool_device_properties *device,
                               const gpupool_allocation_info *allocation)
{
    json_t *item = output_item(device->server), *leases = new_array();
    set_number(item, "id", allocation->id);
    set_text(item, "device", device->uuid);
    set_number(item, "size_bytes", allocation->size_bytes);
    set_number(item, "active_bytes", allocation->active_bytes);
    set_number(item, "alignment", allocation->alignment);
    set_text(item, "label", allocation->label);
    set_text(item, "heap", name_of_heap(allocation->heap));
    set_text(item, "element_type", allocation->element_type);
    set_number(item, "element_size", allocation->element_size);
    for (size_t i = 0; i < allocation->lease_count; i++)
        json_array_append_new(leases, json_integer((json_int_t)allocation->lease_ids[i]));
    json_object_set_new(item, "lease_ids", leases);
    set_text(item, "tenant", allocation->tenant);
    set_text(item, "name", allocation->name);
    set_flag(item, "mappable", allocation->mappable);
    set_flag(item, "wrapped", allocation->wrapped);
    set_flag(item, "sealed", allocation->sealed);
    set_flag(item, "orphaned", allocation->orphaned);
    set_number(item, "mapping_count", allocation->mapping_count);
    json_object_set_new(item, "mappings",
                        mappings_json(allocation->mappings, allocation->listed_mapping_count));
    return item;
}

static void holders_cell(struct table *table, const gpupool_allocation_info *allocation)
{
    if (allocation->lease_count > 1)
        table_cell(table, "%" PRIu64 "+%zu", allocation->lease_ids[0], allocation->lease_count - 1);
    else if (allocation->lease_count)
        table_cell(table, "%" PRIu64, allocation->lease_ids[0]);
    else
        table_cell(table, "-");
}

static void state_cell(struct table *table, const gpupool_allocation_info *allocation)
{
    char *states = NULL;
    if (allocation->mappable)
        text_join(&states, ",", "mappable");
    if (allocation->wrapped)
        text_join(&states, ",", "wrapped");
    if (allocation->sealed)
        text_join(&states, ",", "sealed");
    if (allocation->orphaned)
        text_join(&states, ",", "orphaned");
    table_cell(table, "%s", text_or(states, ""));
    free(states);
}

/* After the label comes whatever keeps the memory besides a lease: a name, or mappings. */
static void label_cell(struct table *table, const gpupool_allocation_info *allocation)
{
    char *text = NULL;
    if (*allocation->label)
        text_join(&text, " ", "%s", allocation->label);
    if (*allocation->name)
        text_join(&text, " ", "(name %s)", allocation->name);
    for (size_t i = 0; allocation->orphaned && i < allocation->listed_mapping_count; i++) {
        const gpupool_mapping_info *mapping = allocation->mappings[i];
        char *labels = labels_text(mapping->labels, mapping->label_count);
        text_join(&text, " ", "(mapped by lease %" PRIu64 " %s)", mapping->lease_id, labels);
        free(labels);
    }
    table_cell(table, "%s", text_or(text, ""));
    free(text);
}

static int show_allocation(const gpupool_allocation_info *allocation, void *context)
{
    const struct visit *visit = context;
    const gpupool_device_properties *device = visit->device->properties;
    if (visit->cli->output.is_json) {
        output_json(&visit->cli->output, allocation_json(device, allocation));
        return 0;
    }
    struct table *table = output_begin_row(&visit->cli->output, device->server);
    table_cell(table, "%u", device->index);
    table_cell(table, "%" PRIu64, allocation->id);
    table_cell(table, "%s", format_size(allocation->size_bytes).text);
    holders_cell(table, allocation);
    table_cell(table, "%s", name_of_heap(allocation->heap));
    if (allocation->element_size)
        table_cell(table, "%s[%" PRIu64 "]", allocation->element_type,
                   allocation->size_bytes / allocation->element_size);
    else
        table_cell(table, "%s", allocation->element_type);
    state_cell(table, allocation);
    label_cell(table, allocation);
    return 0;
}

static gpupool_error *list_allocations(struct visit *visit)
{
    struct cli *cli = visit->cli;
    bool *has_listed = visit->context;
    gpupool_error *error = gpupool_list_allocations(cli->client, visit->device->device,
                                                    cli->options.lease_id, show_allocation, visit);
    /* The lease of --lease is on one server. The others rightly say that they do not have it. */
    if (error_is(error, STATUS_LEASE_LOST)) {
        error_free(error);
        return NULL;
    }
    if (!error)
        *has_listed = true;
    return error;
}

static int run_allocations(struct cli *cli)
{
    bool has_listed = false;
    output_begin(&cli->output, "allocations");
    output_headings(&cli->output, (const char *[]){"DEVICE", "ALLOCATION", "SIZE", "LEASE", "HEAP",
                                                   "TYPE", "STATE", "LABEL", NULL});
    for_each_device(cli, list_allocations, &has_listed);
    if (!has_listed && !cli->output.has_failed)
        output_failure(&cli->output, no_such_lease(cli->options.lease_id));
    return output_end(&cli->output);
}

const struct command allocations_command = {
    .name = "allocations",
    .summary = "list the allocations",
    .flags = TAKES(DEVICE) | TAKES(LEASE),
    .run = run_allocations,
};
