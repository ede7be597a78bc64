/* gpupool map: shows where the extents and blocks of each heap lie, in the terminal, on a web page
 * or as JSON. */
#include "client/cli/commands/map/grid.h"
#include "client/cli/commands/map/html.h"
#include "client/cli/support/command.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/json.h"
#include "client/cli/support/output_file.h"
#include "client/cli/support/selection.h"

struct map {
    FILE *page; /* NULL without --html. */
    size_t drawn_count;
};

static gpupool_error *draw_heap(struct visit *visit, gpupool_heap heap)
{
    struct map *map = visit->context;
    struct cli *cli = visit->cli;
    struct layout layout;
    gpupool_error *error = layout_gather(cli->client, visit->device, heap, &layout);
    if (!error) {
        if (map->page)
            html_add(map->page, &layout);
        else
            grid_print(&layout);
        if (!cli->output.is_json)
            output_count_item(&cli->output);
        map->drawn_count++;
    }
    layout_destroy(&layout);
    return error;
}

struct listing {
    struct cli *cli;
    const gpupool_device_properties *device;
    gpupool_heap heap;
};

static int print_item(const gpupool_layout_info *info, void *context)
{
    const struct listing *listing = context;
    json_t *item = output_item(listing->device->server);
    set_text(item, "device", listing->device->uuid);
    set_text(item, "heap", name_of_heap(listing->heap));
    set_text(item, "kind", info->allocation_id ? "block" : "extent");
    set_number(item, "offset", info->offset);
    set_number(item, "size_bytes", info->size_bytes);
    set_number(item, "allocation_id", info->allocation_id);
    set_number(item, "lease_id", info->lease_id);
    set_text(item, "label", info->label);
    output_json(&listing->cli->output, item);
    return 0;
}

/* With both --json and --html, a heap goes to both. */
static gpupool_error *map_heap(struct visit *visit, gpupool_heap heap)
{
    const struct map *map = visit->context;
    struct cli *cli = visit->cli;
    if (cli->output.is_json) {
        struct listing listing = {cli, visit->device->properties, heap};
        TRY(gpupool_list_layout(cli->client, visit->device->device, heap, print_item, &listing));
    }
    if (map->page || !cli->output.is_json)
        TRY(draw_heap(visit, heap));
    return NULL;
}

/* Without --heap it maps the device heap, and the others while they hold anything. */
static gpupool_error *map_device(struct visit *visit)
{
    if (visit->cli->options.heap)
        return map_heap(visit, visit->cli->options.heap);
    for (size_t i = 0; i < visit->device->heap_count; i++) {
        const gpupool_heap_stats *heap = visit->device->heaps[i];
        if (heap->heap == GPUPOOL_HEAP_DEVICE || heap->reserved_bytes)
            TRY(map_heap(visit, heap->heap));
    }
    return NULL;
}

static gpupool_error *map_into_page(struct cli *cli)
{
    struct output_file file;
    TRY(output_file_open(&file, cli->options.html_path));
    struct map map = {.page = file.stream};
    html_begin(map.page);
    for_each_device(cli, map_device, &map);
    html_end(map.page);
    TRY(output_file_close(&file, map.drawn_count > 0));
    if (map.drawn_count > 0)
        output_warning(cli->options.html_path, "written");
    return NULL;
}

static int run_map(struct cli *cli)
{
    output_begin(&cli->output, "layout");
    if (cli->options.html_path)
        output_failure(&cli->output, map_into_page(cli));
    else
        for_each_device(cli, map_device, &(struct map){0});
    return output_end(&cli->output);
}

const struct command map_command = {
    .name = "map",
    .summary = "draw the pools' extents and blocks",
    .flags = TAKES(DEVICE) | TAKES(HEAP) | TAKES(HTML),
    .run = run_map,
};
