/* gpupool leases, allocations and events. */
#include <stdlib.h>

#include "client/cli/cli.h"
#include "common/text.h"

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

static json_t *lease_json(const struct listing *listing, const gpupool_lease_info *lease)
{
    json_t *item = begin_item(listing, lease->id);
    set_seconds(item, "ttl", lease->ttl_ms);
    set_seconds(item, "expires_in", lease->expires_in_ms);
    set_text(item, "created_at", format_time((uint64_t)lease->created_at_ns).text);
    json_object_set_new(item, "labels", labels_json(lease->labels, lease->label_count));
    set_number(item, "active_bytes", lease->active_bytes);
    set_number(item, "requested_bytes", lease->requested_bytes);
    set_number(item, "allocation_count", lease->allocation_count);
    set_text(item, "tenant", lease->tenant);
    set_number(item, "reserve_bytes", lease->reserve_bytes);
    set_flag(item, "external", lease->external);
    set_number(item, "limit_bytes", lease->limit_bytes);
    set_number(item, "parent_lease_id", lease->parent_lease_id);
    set_number(item, "drawn_bytes", lease->drawn_bytes);
    return item;
}

/* A lease has a reservation or a parent, never both. */
static void reservation_cell(struct table *table, const gpupool_lease_info *lease)
{
    if (lease->parent_lease_id)
        table_cell(table, "parent=%" PRIu64, lease->parent_lease_id);
    else
        table_cell(table, "%s%s",
                   lease->reserve_bytes ? format_size(lease->reserve_bytes).text : "",
                   lease->external ? ",external" : "");
}

static int show_lease(const gpupool_lease_info *lease, void *context)
{
    struct listing *listing = context;
    if (listing->cli->json) {
        output_json(listing->cli, lease_json(listing, lease));
        return 0;
    }
    struct table *table = begin_row(listing, lease->id);
    table_cell(table, "%s", format_size(lease->active_bytes).text);
    table_cell(table, "%" PRIu64, lease->allocation_count);
    table_cell(table, "%s", format_duration(lease->expires_in_ms * MILLISECOND).text);
    reservation_cell(table, lease);
    table_cell(table, "%s", lease->tenant);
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
    for_each_device(cli,
                    (const char *[]){"DEVICE", "LEASE", "ACTIVE", "BLOCKS", "EXPIRES",
                                     "RESERVATION", "TENANT", "LABELS", NULL},
                    list_leases);
}

static json_t *allocation_json(const struct listing *listing,
                               const gpupool_allocation_info *allocation)
{
    json_t *item = begin_item(listing, allocation->id), *leases = or_exit(json_array());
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
    char *state = text_of(
        "%s%s%s%s", allocation->mappable ? ",mappable" : "", allocation->wrapped ? ",wrapped" : "",
        allocation->sealed ? ",sealed" : "", allocation->orphaned ? ",orphaned" : "");
    table_cell(table, "%s", state + (*state != '\0'));
    free(state);
}

/* With what keeps the memory, where that is not a lease. */
static void label_cell(struct table *table, const gpupool_allocation_info *allocation)
{
    char *text = NULL;
    size_t size;
    FILE *stream = or_exit(open_memstream(&text, &size));
    (void)fputs(allocation->label, stream);
    if (*allocation->name)
        (void)fprintf(stream, " (name %s)", allocation->name);
    for (size_t i = 0; allocation->orphaned && i < allocation->listed_mapping_count; i++) {
        const gpupool_mapping_info *mapping = allocation->mappings[i];
        char *labels = labels_text(mapping->labels, mapping->label_count);
        (void)fprintf(stream, " (mapped by lease %" PRIu64 " %s)", mapping->lease_id, labels);
        free(labels);
    }
    (void)fclose(stream);
    table_cell(table, "%s", (char *)or_exit(text) + (size && !*allocation->label));
    free(text);
}

static int show_allocation(const gpupool_allocation_info *allocation, void *context)
{
    struct listing *listing = context;
    if (listing->cli->json) {
        output_json(listing->cli, allocation_json(listing, allocation));
        return 0;
    }
    struct table *table = begin_row(listing, allocation->id);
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
    for_each_device(cli,
                    (const char *[]){"DEVICE", "ALLOCATION", "SIZE", "LEASE", "HEAP", "TYPE",
                                     "STATE", "LABEL", NULL},
                    list_allocations);
    if (is_lease_known || cli->has_failed)
        return;
    gpupool_error *error = error_new(
        STATUS_LEASE_LOST, "there is no lease %" PRIu64 "; see gpupool leases", cli->lease_id);
    output_failure(cli, error);
}

static json_t *event_json(const struct listing *listing, const gpupool_event_info *event,
                          const char *kind)
{
    json_t *item = begin_item(listing, event->id), *holders = or_exit(json_array());
    set_text(item, "time", format_time((uint64_t)event->time_ns).text);
    set_text(item, "kind", kind);
    set_text(item, "reason", event->reason);
    set_text(item, "message", event->message);
    set_number(item, "lease_id", event->lease_id);
    json_object_set_new(item, "labels", labels_json(event->labels, event->label_count));
    set_number(item, "size_bytes", event->size_bytes);
    set_text(item, "heap", name_of_heap(event->heap));
    set_text(item, "tenant", event->tenant);
    for (size_t i = 0; i < event->holder_count; i++) {
        const gpupool_holder_info *lease = event->holders[i];
        json_t *holder = or_exit(json_object());
        set_number(holder, "lease_id", lease->lease_id);
        set_number(holder, "active_bytes", lease->active_bytes);
        json_object_set_new(holder, "labels", labels_json(lease->labels, lease->label_count));
        set_text(holder, "tenant", lease->tenant);
        json_array_append_new(holders, holder);
    }
    json_object_set_new(item, "holders", holders);
    return item;
}

static void print_owner(const char *tenant, const gpupool_label *labels, size_t count)
{
    char *text = labels_text(labels, count);
    text_print_safely(stdout, tenant);
    (void)fputs("  ", stdout);
    text_print_safely(stdout, text);
    putchar('\n');
    free(text);
}

/* An event is too much for a row, so it gets a paragraph. */
static int show_event(const gpupool_event_info *event, void *context)
{
    struct listing *listing = context;
    const char *kind = event->kind == GPUPOOL_EVENT_REFUSED      ? "refused"
                       : event->kind == GPUPOOL_EVENT_LEASE_LOST ? "lease_lost"
                                                                 : "unspecified";
    if (listing->cli->json) {
        output_json(listing->cli, event_json(listing, event, kind));
        return 0;
    }
    printf("%s%s  %s  %s  device %u  ", listing->cli->item_count++ ? "\n" : "",
           format_time((uint64_t)event->time_ns).text, kind, format_size(event->size_bytes).text,
           listing->device->index);
    text_print_safely(stdout, listing->cli->has_many_servers ? listing->device->server : "");
    printf("\n  lease   %-16" PRIu64 "  ", event->lease_id);
    print_owner(event->tenant, event->labels, event->label_count);
    (void)fputs("  why     ", stdout);
    text_print_safely(stdout, event->message);
    putchar('\n');
    for (size_t i = 0; i < event->holder_count; i++) {
        const gpupool_holder_info *lease = event->holders[i];
        printf("  holder  %-16" PRIu64 "  %s  ", lease->lease_id,
               format_size(lease->active_bytes).text);
        print_owner(lease->tenant, lease->labels, lease->label_count);
    }
    return 0;
}

static gpupool_error *list_events(struct cli *cli, const gpupool_server_info *server,
                                  const gpupool_device_info *device)
{
    struct listing listing = {cli, device->properties};
    (void)server;
    return gpupool_list_events(cli->client, device->device, show_event, &listing);
}

void run_events(struct cli *cli)
{
    output_begin(cli, "events");
    for_each_device(cli, NULL, list_events);
}
