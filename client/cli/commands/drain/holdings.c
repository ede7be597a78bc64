#include "client/cli/commands/drain/holdings.h"

#include <stdlib.h>

#include "client/cli/support/lease_format.h"
#include "client/cli/support/name_format.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

/* It frees the line. */
static void print_line(char *line)
{
    (void)fputs("  ", stderr);
    text_print_safely(stderr, line);
    (void)fputc('\n', stderr);
    free(line);
}

static int take_lease(const gpupool_lease_info *lease, void *context)
{
    const struct visit *visit = context;
    const struct holdings *holdings = visit->context;
    const gpupool_device_properties *device = visit->device->properties;
    char *labels = labels_text(lease->labels, lease->label_count);
    print_line(text_of("lease %" PRIu64 " of %s, %s on device %u%s%s", lease->id, lease->tenant,
                       format_size(max_u64(lease->active_bytes, lease->reserve_bytes)).text,
                       device->index, *labels ? ": " : "", labels));
    free(labels);
    json_array_append_new(holdings->leases, lease_json(device, lease));
    return 0;
}

static int take_name(const gpupool_name_info *name, void *context)
{
    const struct visit *visit = context;
    const struct holdings *holdings = visit->context;
    const gpupool_device_properties *device = visit->device->properties;
    if (name->evictable)
        return 0;
    print_line(text_of("name %s of %s, %s on device %u%s", name->name, name->tenant,
                       format_size(name->size_bytes).text, device->index,
                       name->keep ? ": kept until it is deleted" : ""));
    json_array_append_new(holdings->names, name_json(device, name));
    return 0;
}

static gpupool_error *list_device(struct visit *visit)
{
    TRY(gpupool_list_leases(visit->cli->client, visit->device->device, take_lease, visit));
    return gpupool_list_names(visit->cli->client, visit->device->device, take_name, visit);
}

void holdings_list(struct cli *cli, struct holdings *holdings)
{
    json_array_clear(holdings->leases);
    json_array_clear(holdings->names);
    for_each_device(cli, list_device, holdings);
}

char *holdings_text(const gpupool_drain_info *counts)
{
    return text_of("%" PRIu64 " lease%s and %" PRIu64 " name%s", counts->lease_count,
                   counts->lease_count == 1 ? "" : "s", counts->name_count,
                   counts->name_count == 1 ? "" : "s");
}
