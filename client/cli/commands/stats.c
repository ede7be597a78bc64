#include "client/cli/commands/stats.h"

#include "client/cli/support/command.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/json.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/units.h"
#include "common/views.h"

/* ---- A row for each heap ---- */

/* The device heap is always shown, and the others while they hold anything. */
static void show_heaps(const struct visit *visit)
{
    const gpupool_device_info *device = visit->device;
    for (size_t i = 0; i < device->heap_count; i++) {
        const gpupool_heap_stats *heap = device->heaps[i];
        if (heap->heap != GPUPOOL_HEAP_DEVICE && heap->reserved_bytes == 0)
            continue;
        uint64_t sizes[] = {heap->total_bytes, heap->available_bytes, heap->largest_block_bytes,
                            heap->active_bytes, heap->cached_bytes};
        struct formatted allowance = {""};
        if (heap->heap == GPUPOOL_HEAP_DEVICE)
            allowance = format_size(device->stats->allowance_bytes);

        struct table *table = output_begin_row(&visit->cli->output, visit->server->server);
        table_cell(table, "%u", device->properties->index);
        for (size_t k = 0; k < COUNT_OF(sizes); k++)
            table_cell(table, "%s", format_size(sizes[k]).text);
        table_cell(table, "%s", allowance.text);
        table_cell(table, "%" PRIu64, heap->num_allocs - heap->num_frees);
        table_cell(table, "%" PRIu64, heap->num_oom);
        table_cell(table, "%s", name_of_heap(heap->heap));
    }
}

/* ---- With --device, a row for each counter ---- */

static struct formatted format_counter(enum counter_kind kind, uint64_t value)
{
    if (kind == COUNTER_NANOSECONDS)
        return format_duration(value);
    if (kind == COUNTER_BYTES || kind == COUNTER_TOTAL_BYTES)
        return format_size(value);
    return format_count(value);
}

/* `heap` is NULL for a counter of the whole device. */
static void show_counter(const struct visit *visit, const char *heap, const char *name,
                         enum counter_kind kind, uint64_t value, const char *help)
{
    struct table *table = output_begin_row(&visit->cli->output, visit->server->server);
    if (heap)
        table_cell(table, "%s.%s", heap, name);
    else
        table_cell(table, "%s", name);
    table_cell(table, "%s", format_counter(kind, value).text);
    table_cell(table, "%s", help);
}

static void show_every_counter(const struct visit *visit)
{
#define SHOW_COUNTER(name, kind, help) \
    show_counter(visit, NULL, #name, COUNTER_##kind, device->stats->name, help);
#define SHOW_OF_HEAP(name, kind, help) \
    show_counter(visit, name_of_heap(heap->heap), #name, COUNTER_##kind, heap->name, help);
    const gpupool_device_info *device = visit->device;
    DEVICE_COUNTERS(SHOW_COUNTER)
    SHOW_COUNTER(allowance_bytes, BYTES, "What this caller may still take")
    /* The first heap is the device heap, whose counters are among those above. */
    for (size_t i = 1; i < device->heap_count; i++) {
        const gpupool_heap_stats *heap = device->heaps[i];
        if (heap->num_allocs || heap->num_oom) {
            HEAP_COUNTERS(SHOW_OF_HEAP)
        }
    }
}

/* ---- With --view, a row for each field of that interface ---- */

static void set_view(json_t *item, const gpupool_device_info *device, enum view view)
{
#define SET_CLIKA(name, kind, help) set_number(item, #name, device->stats->name);
#define SET_EXTENDED(name, wire_name) set_number(item, #name, device->extended->name);
#define SET_REAL(name, wire_name) \
    json_object_set_new(item, #name, json_real(device->extended->name));
#define SET_CAL(name, wire_name) set_number(item, #name, device->cal->name);
    INVARIANT(view != VIEW_ALL);
    if (view == VIEW_CLIKA) {
        CLIKA_COUNTERS(SET_CLIKA)
    } else if (view == VIEW_EXTENDED) {
        EXTENDED_INTEGERS(SET_EXTENDED)
        EXTENDED_REALS(SET_REAL)
        set_text(item, "LastUpdate", device->extended->LastUpdate);
    } else {
        SET_CAL(struct_size, struct_size)
        CAL_FIELDS(SET_CAL)
    }
}

/* The values stay in the view's own units. */
static void show_view(const struct visit *visit)
{
    struct cli *cli = visit->cli;
    const gpupool_device_info *device = visit->device;
    json_t *fields = new_object();
    set_view(fields, device, cli->options.view);
    for (void *at = json_object_iter(fields); at; at = json_object_iter_next(fields, at)) {
        const json_t *value = json_object_iter_value(at);
        struct table *table = output_begin_row(&cli->output, visit->server->server);
        table_cell(table, "%u", device->properties->index);
        table_cell(table, "%s", json_object_iter_key(at));
        if (json_is_string(value))
            table_cell(table, "%s", json_string_value(value));
        else if (json_is_real(value))
            table_cell(table, "%.3f", json_number_value(value));
        else
            table_cell(table, "%.0f", json_number_value(value));
    }
    json_decref(fields);
}

/* ---- A second table, of the tenants ---- */

/* The cells are kept as text, since they must wait for the end of the first table. */
static void gather_tenants(const struct visit *visit, struct words *cells)
{
    const gpupool_device_info *device = visit->device;
    for (size_t i = 0; i < device->tenant_count; i++) {
        const gpupool_tenant_info *tenant = device->tenants[i];
        struct formatted quota = {""};
        if (tenant->quota_bytes != GPUPOOL_UNLIMITED)
            quota = format_size(tenant->quota_bytes);

        if (visit->cli->output.shows_servers)
            words_add(cells, text_of("%s", device->properties->server));
        words_add(cells, text_of("%u", device->properties->index));
        words_add(cells, text_of("%s", format_size(tenant->used_bytes).text));
        words_add(cells, text_of("%s", quota.text));
        words_add(cells, text_of("%" PRIu64, tenant->live_leases));
        words_add(cells, text_of("%" PRIu64, tenant->num_quota_refusals));
        words_add(cells, text_of("%s", format_size(tenant->cache_bytes).text));
        words_add(cells, text_of("%s", tenant->tenant));
    }
}

static void show_tenants(struct output *output, const struct words *cells)
{
    table_end(&output->table);
    putchar('\n');
    output_headings(output, (const char *[]){"DEVICE", "USED", "QUOTA", "LEASES", "REFUSED",
                                             "CACHE", "TENANT", NULL});
    for (size_t i = 0; i < cells->count; i++)
        table_cell(&output->table, "%s", cells->items[i]);
}

/* ---- The command ---- */

static json_t *stats_json(const struct visit *visit)
{
    json_t *item = output_item(visit->server->server);
    set_text(item, "uuid", visit->device->properties->uuid);
    if (visit->cli->options.view == VIEW_ALL)
        set_stats(item, visit->device);
    else
        set_view(item, visit->device, visit->cli->options.view);
    return item;
}

static gpupool_error *show_stats(struct visit *visit)
{
    struct cli *cli = visit->cli;
    warn_if_unavailable(visit->device->properties);
    if (cli->output.is_json) {
        output_json(&cli->output, stats_json(visit));
        return NULL;
    }
    if (cli->options.view != VIEW_ALL) {
        show_view(visit);
        return NULL;
    }
    if (cli->options.device)
        show_every_counter(visit);
    else
        show_heaps(visit);
    if (has_tenants(visit->device))
        gather_tenants(visit, visit->context);
    return NULL;
}

static const char *const *choose_headings(const struct options *options)
{
    static const char *const of_heaps[] = {"DEVICE", "TOTAL",  "AVAILABLE", "LARGEST",
                                           "ACTIVE", "CACHED", "ALLOWANCE", "BLOCKS",
                                           "OOM",    "HEAP",   NULL};
    static const char *const of_counters[] = {"COUNTER", "VALUE", "MEANING", NULL};
    static const char *const of_view[] = {"DEVICE", "FIELD", "VALUE", NULL};
    if (options->view != VIEW_ALL)
        return of_view;
    if (options->device)
        return of_counters;
    return of_heaps;
}

int run_stats(struct cli *cli)
{
    struct words tenant_cells = {0};
    output_begin(&cli->output, "devices");
    output_headings(&cli->output, choose_headings(&cli->options));
    for_each_device(cli, show_stats, &tenant_cells);
    if (tenant_cells.count)
        show_tenants(&cli->output, &tenant_cells);
    words_free_all(&tenant_cells);
    return output_end(&cli->output);
}

const struct command stats_command = {
    .name = "stats",
    .summary = "show how full they are; with --device, every counter",
    .flags = TAKES(DEVICE) | TAKES(VIEW),
    .run = run_stats,
};
