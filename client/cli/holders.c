/* gpupool leases and allocations. */
#include <stdlib.h>

#include "client/cli/cli.h"

struct listing {
    struct cli *cli;
    const gpupool_device_properties *device;
};

static json_t *begin_item(const struct listing *listing, uint64_t id)
{
    json_t *item = output_item(listing->device->server);
    set_number(item, "id", id);
    set_text(item, "device", listing->device->uuid);
    return item;
}

static struct table *begin_row(const struct listing *listing, uint64_t id)
{
    output_begin_row(listing->cli, listing->device->server);
    table_cell(&listing->cli->table, "%u", listing->device->index);
    table_cell(&listing->cli->table, "%" PRIu64, id);
    return &listing->cli->table;
}

static void labels_cell(struct table *table, const gpupool_label *labels, size_t count)
{
    char *text = NULL;
    size_t size;
    FILE *stream = or_exit(open_memstream(&text, &size));
    for (size_t i = 0; i < count; i++)
        (void)fprintf(stream, "%s%s=%s", i ? "," : "", labels[i].key, labels[i].value);
    (void)fclose(stream);
    table_cell(table, "%s", (char *)or_exit(text));
    free(text);
}

static int show_lease(const gpupool_lease_info *lease, void *context)
{
    struct listing *listing = context;
    if (listing->cli->json) {
        json_t *item = begin_item(listing, lease->id), *labels = or_exit(json_object());
        json_object_set_new(item, "ttl", json_real((double)lease->ttl_ms / 1000));
        json_object_set_new(item, "expires_in", json_real((double)lease->expires_in_ms / 1000));
        set_text(item, "created_at", format_time((uint64_t)lease->created_at_ns).text);
        for (size_t i = 0; i < lease->label_count; i++)
            set_text(labels, lease->labels[i].key, lease->labels[i].value);
        json_object_set_new(item, "labels", labels);
        set_number(item, "active_bytes", lease->active_bytes);
        set_number(item, "requested_bytes", lease->requested_bytes);
        set_number(item, "allocation_count", lease->allocation_count);
        output_json(listing->cli, item);
        return 0;
    }
    struct table *table = begin_row(listing, lease->id);
    table_cell(table, "%s", format_size(lease->active_bytes).text);
    table_cell(table, "%" PRIu64, lease->allocation_count);
    table_cell(table, "%s", format_duration(lease->expires_in_ms * MILLISECOND).text);
    labels_cell(table, lease->labels, lease->label_count);
    return 0;
}

static gpupool_error *list_leases(struct cli *cli, const gpupool_server_info *server,
                                  const gpupool_device_info *device)
{
    struct listing listing = {cli, device->properties};
    (void)server;
    return gpupool_list_leases(cli->client, device->device, show_lease, &listing);
}

void run_leases(struct cli *cli)
{
    output_begin(cli, "leases");
    for_each_device(
        cli, (const char *[]){"DEVICE", "LEASE", "ACTIVE", "BLOCKS", "EXPIRES", "LABELS", NULL},
        list_leases);
}

static int show_allocation(const gpupool_allocation_info *allocation, void *context)
{
    struct listing *listing = context;
    if (listing->cli->json) {
        json_t *item = begin_item(listing, allocation->id), *leases = or_exit(json_array());
        set_number(item, "size_bytes", allocation->size_bytes);
        set_number(item, "active_bytes", allocation->active_bytes);
        set_number(item, "alignment", allocation->alignment);
        set_text(item, "label", allocation->label);
        for (size_t i = 0; i < allocation->lease_count; i++)
            json_array_append_new(leases, json_integer((json_int_t)allocation->lease_ids[i]));
        json_object_set_new(item, "lease_ids", leases);
        output_json(listing->cli, item);
        return 0;
    }
    struct table *table = begin_row(listing, allocation->id);
    table_cell(table, "%s", format_size(allocation->size_bytes).text);
    table_cell(table, "%" PRIu64, allocation->lease_count ? allocation->lease_ids[0] : 0);
    table_cell(table, "%s", allocation->label);
    return 0;
}

/* Whether any server has the lease of --lease. The others rightly say that they do not. */
static bool is_lease_known;

static gpupool_error *list_allocations(struct cli *cli, const gpupool_server_info *server,
                                       const gpupool_device_info *device)
{
    struct listing listing = {cli, device->properties};
    (void)server;
    gpupool_error *error = gpupool_list_allocations(cli->client, device->device, cli->lease_id,
                                                    show_allocation, &listing);
    is_lease_known |= !error;
    if (gpupool_error_status(error) != GPUPOOL_LEASE_LOST)
        return error;
    gpupool_error_free(error);
    return NULL;
}

void run_allocations(struct cli *cli)
{
    output_begin(cli, "allocations");
    for_each_device(cli, (const char *[]){"DEVICE", "ALLOCATION", "SIZE", "LEASE", "LABEL", NULL},
                    list_allocations);
    if (is_lease_known || cli->has_failed)
        return;
    gpupool_error *error = error_new(
        STATUS_LEASE_LOST, "there is no lease %" PRIu64 "; see gpupool leases", cli->lease_id);
    output_error(cli, NULL, error);
    gpupool_error_free(error);
}
