/* gpupool devices, stats, trim and health. */
#include <stdlib.h>

#include "client/cli/cli.h"
#include "common/properties.h"
#include "common/views.h"

static void set_properties(json_t *item, const gpupool_device_properties *properties)
{
#define SET_TEXT(name, bytes) set_text(item, #name, properties->name);
#define SET_NUMBER(name, type) set_number(item, #name, (uint64_t)properties->name);
#define SET_FLAG(name) set_flag(item, #name, properties->name);
    set_number(item, "index", properties->index);
    set_text(item, "kind",
             properties->kind == GPUPOOL_DEVICE_CPU    ? "cpu"
             : properties->kind == GPUPOOL_DEVICE_CUDA ? "cuda"
                                                       : "unspecified");
    TEXT_PROPERTIES(SET_TEXT)
    NUMBER_PROPERTIES(SET_NUMBER)
    FLAG_PROPERTIES(SET_FLAG)
}

#define SET_COUNTER(name, kind, help) set_number(item, #name, from->name);

static json_t *heap_json(const gpupool_heap_stats *from)
{
    json_t *item = or_exit(json_object());
    set_text(item, "heap", name_of_heap(from->heap));
    HEAP_COUNTERS(SET_COUNTER)
    return item;
}

static json_t *tenant_json(const gpupool_tenant_info *tenant)
{
    json_t *item = or_exit(json_object());
    set_text(item, "tenant", tenant->tenant);
    set_number(item, "used_bytes", tenant->used_bytes);
    set_limit(item, "quota_bytes", tenant->quota_bytes);
    set_number(item, "live_leases", tenant->live_leases);
    set_number(item, "num_quota_refusals", tenant->num_quota_refusals);
    return item;
}

static void set_stats(json_t *item, const gpupool_device_info *device)
{
    const gpupool_memory_stats *from = device->stats;
    json_t *heaps = or_exit(json_array()), *tenants = or_exit(json_array());
    set_number(item, "index", device->properties->index);
    set_text(item, "uuid", device->properties->uuid);
    set_text(item, "sampled_at", format_time((uint64_t)from->sampled_at_ns).text);
    DEVICE_COUNTERS(SET_COUNTER)
    for (size_t i = 0; i < device->heap_count; i++)
        json_array_append_new(heaps, heap_json(device->heaps[i]));
    json_object_set_new(item, "heaps", heaps);
    set_number(item, "allowance_bytes", from->allowance_bytes);
    for (size_t i = 0; i < device->tenant_count; i++)
        json_array_append_new(tenants, tenant_json(device->tenants[i]));
    json_object_set_new(item, "tenants", tenants);
}

json_t *device_json(const gpupool_server_info *server, const gpupool_device_info *device)
{
    json_t *item = output_item(server->server);
    set_properties(item, device->properties);
    set_stats(item, device);
    set_text(item, "node_name", server->node_name);
    set_text(item, "server_version", server->server_version);
    set_number(item, "instance_id", server->instance_id);
    return item;
}

static void set_view(json_t *item, const gpupool_device_info *device, enum view view)
{
#define SET_EXTENDED(name, wire_name) set_number(item, #name, device->extended->name);
#define SET_REAL(name, wire_name) \
    json_object_set_new(item, #name, json_real(device->extended->name));
#define SET_CAL(name, wire_name) set_number(item, #name, device->cal->name);
    const gpupool_memory_stats *from = device->stats;
    if (view == VIEW_CLIKA) {
        CLIKA_COUNTERS(SET_COUNTER)
    } else if (view == VIEW_EXTENDED) {
        EXTENDED_INTEGERS(SET_EXTENDED)
        EXTENDED_REALS(SET_REAL)
        set_text(item, "LastUpdate", device->extended->LastUpdate);
    } else {
        SET_CAL(struct_size, struct_size)
        CAL_FIELDS(SET_CAL)
    }
}

static void warn_if_unavailable(const gpupool_device_properties *properties)
{
    char subject[sizeof properties->server + 48];
    (void)snprintf(subject, sizeof subject, "%s: device %u is unavailable", properties->server,
                   properties->index);
    if (properties->unavailable_reason[0])
        output_warning(subject, properties->unavailable_reason);
}

static gpupool_error *show_device(struct cli *cli, const gpupool_server_info *server,
                                  const gpupool_device_info *device)
{
    const gpupool_device_properties *properties = device->properties;
    warn_if_unavailable(properties);
    if (cli->json) {
        output_json(cli, device_json(server, device));
        return NULL;
    }
    output_begin_row(cli, server->server);
    table_cell(&cli->table, "%u", properties->index);
    table_cell(&cli->table, "%s", properties->uuid[0] ? properties->uuid : "N/A");
    table_cell(&cli->table, "%s", format_size(properties->total_memory_bytes).text);
    table_cell(&cli->table, "%s%s", properties->name,
               properties->unavailable_reason[0] ? " (unavailable)" : "");
    return NULL;
}

void run_devices(struct cli *cli)
{
    output_begin(cli, "devices");
    for_each_device(cli, (const char *[]){"DEVICE", "UUID", "TOTAL", "NAME", NULL}, show_device);
}

static void show_counter(struct cli *cli, const char *server, const char *prefix, const char *name,
                         enum counter_kind kind, uint64_t value, const char *help)
{
    output_begin_row(cli, server);
    table_cell(&cli->table, "%s%s%s", prefix, *prefix ? "." : "", name);
    table_cell(&cli->table, "%s",
               (kind == COUNTER_NANOSECONDS                            ? format_duration
                : kind == COUNTER_BYTES || kind == COUNTER_TOTAL_BYTES ? format_size
                                                                       : format_count)(value)
                   .text);
    table_cell(&cli->table, "%s", help);
}

static void show_every_counter(struct cli *cli, const char *server,
                               const gpupool_device_info *device)
{
#define SHOW_COUNTER(name, kind, help) \
    show_counter(cli, server, "", #name, COUNTER_##kind, device->stats->name, help);
#define SHOW_OF_HEAP(name, kind, help) \
    show_counter(cli, server, name_of_heap(heap->heap), #name, COUNTER_##kind, heap->name, help);
    DEVICE_COUNTERS(SHOW_COUNTER)
    SHOW_COUNTER(allowance_bytes, BYTES, "What this caller may still take")
    for (size_t i = 1; i < device->heap_count; i++) {
        const gpupool_heap_stats *heap = device->heaps[i];
        if (heap->num_allocs || heap->num_oom) {
            HEAP_COUNTERS(SHOW_OF_HEAP)
        }
    }
}

/* The device heap, and the others while they hold anything. */
static void show_heaps(struct cli *cli, const char *server, const gpupool_device_info *device)
{
    for (size_t i = 0; i < device->heap_count; i++) {
        const gpupool_heap_stats *heap = device->heaps[i];
        uint64_t sizes[] = {heap->total_bytes, heap->available_bytes, heap->largest_block_bytes,
                            heap->active_bytes, heap->cached_bytes};
        if (heap->heap != GPUPOOL_HEAP_DEVICE && heap->reserved_bytes == 0)
            continue;
        output_begin_row(cli, server);
        table_cell(&cli->table, "%u", device->properties->index);
        for (size_t k = 0; k < COUNT_OF(sizes); k++)
            table_cell(&cli->table, "%s", format_size(sizes[k]).text);
        table_cell(&cli->table, "%s",
                   heap->heap == GPUPOOL_HEAP_DEVICE
                       ? format_size(device->stats->allowance_bytes).text
                       : "");
        table_cell(&cli->table, "%" PRIu64, heap->num_allocs - heap->num_frees);
        table_cell(&cli->table, "%" PRIu64, heap->num_oom);
        table_cell(&cli->table, "%s", name_of_heap(heap->heap));
    }
}

/* The cells of the table of tenants, which has to wait for the end of the one above it. */
static struct words tenant_cells;

static void gather_tenants(const struct cli *cli, const gpupool_device_info *device)
{
    for (size_t i = 0; i < device->tenant_count; i++) {
        const gpupool_tenant_info *tenant = device->tenants[i];
        bool has_quota = tenant->quota_bytes != GPUPOOL_UNLIMITED;
        if (cli->has_many_servers)
            words_add(&tenant_cells, text_of("%s", device->properties->server));
        words_add(&tenant_cells, text_of("%u", device->properties->index));
        words_add(&tenant_cells, text_of("%s", format_size(tenant->used_bytes).text));
        words_add(&tenant_cells,
                  text_of("%s", has_quota ? format_size(tenant->quota_bytes).text : ""));
        words_add(&tenant_cells, text_of("%" PRIu64, tenant->live_leases));
        words_add(&tenant_cells, text_of("%" PRIu64, tenant->num_quota_refusals));
        words_add(&tenant_cells, text_of("%s", tenant->tenant));
    }
}

static void show_tenants(struct cli *cli)
{
    table_end(&cli->table);
    putchar('\n');
    output_headings(
        cli, (const char *[]){"DEVICE", "USED", "QUOTA", "LEASES", "REFUSED", "TENANT", NULL});
    for (size_t i = 0; i < tenant_cells.count; i++) {
        table_cell(&cli->table, "%s", tenant_cells.items[i]);
        free(tenant_cells.items[i]);
    }
    free(tenant_cells.items);
}

/* In the view's own units. */
static void show_view(struct cli *cli, const char *server, const gpupool_device_info *device)
{
    json_t *fields = or_exit(json_object());
    set_view(fields, device, cli->view);
    for (void *at = json_object_iter(fields); at; at = json_object_iter_next(fields, at)) {
        const json_t *value = json_object_iter_value(at);
        output_begin_row(cli, server);
        table_cell(&cli->table, "%u", device->properties->index);
        table_cell(&cli->table, "%s", json_object_iter_key(at));
        if (json_is_string(value))
            table_cell(&cli->table, "%s", json_string_value(value));
        else
            table_cell(&cli->table, "%.*f", json_is_real(value) ? 3 : 0, json_number_value(value));
    }
    json_decref(fields);
}

static gpupool_error *show_stats(struct cli *cli, const gpupool_server_info *server,
                                 const gpupool_device_info *device)
{
    warn_if_unavailable(device->properties);
    if (!cli->json) {
        (cli->view     ? show_view
         : cli->device ? show_every_counter
                       : show_heaps)(cli, server->server, device);
        if (!cli->view && has_tenants(device))
            gather_tenants(cli, device);
        return NULL;
    }
    json_t *item = output_item(server->server);
    set_text(item, "uuid", device->properties->uuid);
    if (cli->view)
        set_view(item, device, cli->view);
    else
        set_stats(item, device);
    output_json(cli, item);
    return NULL;
}

void run_stats(struct cli *cli)
{
    static const char *const summary[] = {"DEVICE", "TOTAL",  "AVAILABLE", "LARGEST",
                                          "ACTIVE", "CACHED", "ALLOWANCE", "BLOCKS",
                                          "OOM",    "HEAP",   NULL};
    static const char *const detail[] = {"COUNTER", "VALUE", "MEANING", NULL};
    static const char *const view[] = {"DEVICE", "FIELD", "VALUE", NULL};
    output_begin(cli, "devices");
    for_each_device(cli, cli->view ? view : cli->device ? detail : summary, show_stats);
    if (tenant_cells.count)
        show_tenants(cli);
}

static gpupool_error *trim_device(struct cli *cli, const gpupool_server_info *server,
                                  const gpupool_device_info *device)
{
    uint64_t released_bytes = 0;
    TRY(gpupool_trim(cli->client, device->device, &released_bytes));
    if (cli->reset_peaks)
        TRY(gpupool_reset_peak_stats(cli->client, device->device));
    if (cli->json) {
        json_t *item = output_item(server->server);
        set_number(item, "index", device->properties->index);
        set_text(item, "uuid", device->properties->uuid);
        set_number(item, "released_bytes", released_bytes);
        output_json(cli, item);
    } else {
        output_begin_row(cli, server->server);
        table_cell(&cli->table, "%u", device->properties->index);
        table_cell(&cli->table, "%s", format_size(released_bytes).text);
    }
    return NULL;
}

void run_trim(struct cli *cli)
{
    output_begin(cli, "devices");
    for_each_device(cli, (const char *[]){"DEVICE", "RELEASED", NULL}, trim_device);
}

static int show_health(const gpupool_health_info *health, void *context)
{
    struct cli *cli = context;
    if (health->error) {
        output_error(cli, health->server, health->error);
        return 0;
    }
    const char *readiness = health->ready ? "serving" : "not_serving";
    const char *liveness = health->live ? "serving" : "not_serving";
    cli->has_answer = true;
    cli->has_failed |= !health->ready || !health->live;
    if (cli->json) {
        json_t *item = output_item(health->server);
        set_text(item, "status", readiness);
        set_text(item, "liveness", liveness);
        output_json(cli, item);
    } else {
        output_begin_row(cli, health->server);
        table_cell(&cli->table, "%s", readiness);
        table_cell(&cli->table, "%s", liveness);
    }
    return 0;
}

void run_health(struct cli *cli)
{
    output_begin(cli, "servers");
    cli->has_many_servers = true; /* Here the server is the subject, so it is always shown. */
    output_headings(cli, (const char *[]){"STATUS", "LIVENESS", NULL});
    gpupool_error *error = gpupool_list_health(cli->client, show_health, cli);
    output_failure(cli, error);
}
