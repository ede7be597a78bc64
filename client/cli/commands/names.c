/* gpupool names: lists the names. The table is sorted, so its rows are gathered first. */
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/command.h"
#include "client/cli/support/name_format.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/units.h"

struct row {
    gpupool_name_info info; /* With copies of its name and its tenant, and no labels. */
    char *server;
    uint32_t device_index;
    size_t arrival; /* Keeps equal names in the order of their devices. */
};

struct rows {
    struct row *items;
    size_t count, capacity;
};

static void add_row(struct rows *rows, const gpupool_device_properties *device,
                    const gpupool_name_info *name)
{
    struct row row = {.info = *name,
                      .server = text_of("%s", device->server),
                      .device_index = device->index,
                      .arrival = rows->count};
    row.info.name = text_of("%s", name->name);
    row.info.tenant = text_of("%s", name->tenant);
    row.info.labels = NULL;
    rows->items = array_grow(rows->items, sizeof row, rows->count, &rows->capacity);
    rows->items[rows->count++] = row;
}

static void free_rows(struct rows *rows)
{
    for (size_t i = 0; i < rows->count; i++) {
        free((char *)rows->items[i].info.name);
        free((char *)rows->items[i].info.tenant);
        free(rows->items[i].server);
    }
    free(rows->items);
}

static int take_name(const gpupool_name_info *name, void *context)
{
    const struct visit *visit = context;
    if (visit->cli->output.is_json)
        output_json(&visit->cli->output, name_json(visit->device->properties, name));
    else
        add_row(visit->context, visit->device->properties, name);
    return 0;
}

static gpupool_error *list_names(struct visit *visit)
{
    return gpupool_list_names(visit->cli->client, visit->device->device, take_name, visit);
}

/* shard-2 comes before shard-10. */
static int compare_rows(const void *first, const void *second)
{
    const struct row *a = first, *b = second;
    int order = strverscmp(a->info.name, b->info.name);
    if (order == 0)
        order = strcmp(a->info.tenant, b->info.tenant);
    if (order == 0)
        order = compare_u64(a->arrival, b->arrival);
    return order;
}

static void state_cell(struct table *table, const gpupool_name_info *name)
{
    const char *evictable = name->evictable ? ",evictable" : "";
    if (name->expires_in_ms != GPUPOOL_UNLIMITED)
        table_cell(table, "expires-in-%s%s",
                   format_duration(name->expires_in_ms * MILLISECOND).text, evictable);
    else if (!name->sealed)
        table_cell(table, "writing%s", evictable);
    else if (name->keep)
        table_cell(table, "kept%s", evictable);
    else
        table_cell(table, "held%s", evictable);
}

static void show_row(struct output *output, const struct row *row)
{
    struct table *table = output_begin_row(output, row->server);
    table_cell(table, "%u", row->device_index);
    table_cell(table, "%s", format_size(row->info.size_bytes).text);
    table_cell(table, "%" PRIu64, row->info.holder_count);
    state_cell(table, &row->info);
    table_cell(table, "%s", row->info.tenant);
    table_cell(table, "%s", row->info.name);
}

static int run_names(struct cli *cli)
{
    struct rows rows = {0};
    output_begin(&cli->output, "names");
    output_headings(&cli->output,
                    (const char *[]){"DEVICE", "SIZE", "HOLDERS", "STATE", "TENANT", "NAME", NULL});
    for_each_device(cli, list_names, &rows);
    if (rows.count)
        qsort(rows.items, rows.count, sizeof *rows.items, compare_rows);
    for (size_t i = 0; i < rows.count; i++)
        show_row(&cli->output, &rows.items[i]);
    free_rows(&rows);
    return output_end(&cli->output);
}

const struct command names_command = {
    .name = "names",
    .summary = "list the names",
    .flags = TAKES(DEVICE),
    .run = run_names,
};
