/* gpupool devices, stats and health. */
#include "client/cli/cli.h"
#include "common/counters.h"
#include "common/properties.h"

static void set_properties(json_t *item, const gpupool_device_properties *properties)
{
#define SET_TEXT(name, bytes) set_text(item, #name, properties->name);
#define SET_NUMBER(name, type) set_number(item, #name, (uint64_t)properties->name);
#define SET_FLAG(name) json_object_set_new(item, #name, json_boolean(properties->name));
    set_number(item, "index", properties->index);
    set_text(item, "kind",
             properties->kind == GPUPOOL_DEVICE_CPU    ? "cpu"
             : properties->kind == GPUPOOL_DEVICE_CUDA ? "cuda"
                                                       : "unspecified");
    TEXT_PROPERTIES(SET_TEXT)
    NUMBER_PROPERTIES(SET_NUMBER)
    FLAG_PROPERTIES(SET_FLAG)
}

static void set_stats(json_t *item, const gpupool_device_info *device)
{
#define SET_COUNTER(name, kind, help) set_number(item, #name, device->stats->name);
    set_number(item, "index", device->properties->index);
    set_text(item, "uuid", device->properties->uuid);
    set_text(item, "sampled_at", format_time((uint64_t)device->stats->sampled_at_ns).text);
    DEVICE_COUNTERS(SET_COUNTER)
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
        json_t *item = output_item(server->server);
        set_properties(item, properties);
        set_stats(item, device);
        set_text(item, "node_name", server->node_name);
        set_text(item, "server_version", server->server_version);
        set_number(item, "instance_id", server->instance_id);
        output_json(cli, item);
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

static void show_counter(struct cli *cli, const char *server, const char *name,
                         enum counter_kind kind, uint64_t value, const char *help)
{
    output_begin_row(cli, server);
    table_cell(&cli->table, "%s", name);
    table_cell(&cli->table, "%s", (kind == COUNTER_BYTES ? format_size : format_count)(value).text);
    table_cell(&cli->table, "%s", help);
}

static gpupool_error *show_stats(struct cli *cli, const gpupool_server_info *server,
                                 const gpupool_device_info *device)
{
    const gpupool_memory_stats *stats = device->stats;
    warn_if_unavailable(device->properties);
    if (cli->json) {
        json_t *item = output_item(server->server);
        set_stats(item, device);
        output_json(cli, item);
    } else if (cli->device) {
#define SHOW_COUNTER(name, kind, help) \
    show_counter(cli, server->server, #name, COUNTER_##kind, stats->name, help);
        DEVICE_COUNTERS(SHOW_COUNTER)
    } else {
        uint64_t sizes[] = {stats->device_total_bytes,  stats->available_bytes,
                            stats->largest_block_bytes, stats->active_bytes,
                            stats->cached_bytes,        stats->peak_active_bytes};
        output_begin_row(cli, server->server);
        table_cell(&cli->table, "%u", device->properties->index);
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            table_cell(&cli->table, "%s", format_size(sizes[i]).text);
        table_cell(&cli->table, "%" PRIu64, stats->num_allocs - stats->num_frees);
        table_cell(&cli->table, "%" PRIu64, stats->num_oom);
    }
    return NULL;
}

void run_stats(struct cli *cli)
{
    static const char *const summary[] = {"DEVICE", "TOTAL", "AVAILABLE", "LARGEST", "ACTIVE",
                                          "CACHED", "PEAK",  "BLOCKS",    "OOM",     NULL};
    static const char *const detail[] = {"COUNTER", "VALUE", "MEANING", NULL};
    output_begin(cli, "devices");
    for_each_device(cli, cli->device ? detail : summary, show_stats);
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
    if (error)
        output_error(cli, NULL, error);
    gpupool_error_free(error);
}
