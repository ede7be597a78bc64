/* gpupool map: gathers each pool's layout, and hands it to the terminal, a page or JSON. */
#include "client/cli/map.h"

#include <stdlib.h>

#include "client/cli/new_file.h"

static FILE *page;
static size_t drawn_count;

static void add_piece(struct pieces *pieces, struct piece piece)
{
    if (pieces->count == pieces->capacity) {
        pieces->capacity = 2 * pieces->capacity + 64;
        pieces->items = or_exit(reallocarray(pieces->items, pieces->capacity, sizeof piece));
    }
    pieces->items[pieces->count++] = piece;
}

static struct owner *find_owner(const struct layout *layout, uint64_t lease_id)
{
    struct owner *owner;
    HASH_FIND(hh, layout->owners, &lease_id, sizeof lease_id, owner);
    return owner;
}

static int gather_piece(const gpupool_layout_info *item, void *context)
{
    struct layout *layout = context;
    struct piece piece = {
        item->offset, layout->reserved_bytes, item->size_bytes, item->allocation_id, NULL, NULL};
    if (!item->allocation_id) {
        add_piece(&layout->extents, piece);
        layout->reserved_bytes += item->size_bytes;
        return 0;
    }
    /* Its extent came just before it, unless the pool changed between two pages. */
    const struct piece *extent =
        layout->extents.count ? &layout->extents.items[layout->extents.count - 1] : NULL;
    if (!extent || item->offset - extent->offset >= extent->size_bytes)
        return 0;
    if (!(piece.owner = find_owner(layout, item->lease_id))) {
        piece.owner = or_exit(calloc(1, sizeof *piece.owner));
        piece.owner->lease_id = item->lease_id;
        if (!item->lease_id)
            piece.owner->labels = text_of("held by a name, or orphaned");
        HASH_ADD(hh, layout->owners, lease_id, sizeof item->lease_id, piece.owner);
    }
    piece.position = extent->position + item->offset - extent->offset;
    piece.label = *item->label ? or_exit(strdup(item->label)) : NULL;
    piece.owner->bytes += item->size_bytes;
    piece.owner->block_count++;
    layout->active_bytes += item->size_bytes;
    add_piece(&layout->blocks, piece);
    return 0;
}

static int gather_labels(const gpupool_lease_info *lease, void *context)
{
    struct owner *owner = find_owner(context, lease->id);
    if (owner && !owner->labels)
        owner->labels = labels_text(lease->labels, lease->label_count);
    return 0;
}

static uint64_t hidden_bytes_of(const struct layout *layout, const gpupool_device_info *device,
                                gpupool_heap heap)
{
    bool may_be_user = has_tenants(device) && device->tenant_count == 1;
    for (size_t i = 0; may_be_user && i < device->heap_count; i++)
        if (device->heaps[i]->heap == heap)
            return subtract_floor(device->heaps[i]->active_bytes, layout->active_bytes);
    return 0;
}

static int compare_owners(const struct owner *a, const struct owner *b)
{
    return compare_u64(b->bytes, a->bytes);
}

static void layout_destroy(struct layout *layout)
{
    for (size_t i = 0; i < layout->blocks.count; i++)
        free(layout->blocks.items[i].label);
    free(layout->blocks.items);
    free(layout->extents.items);
    struct owner *owner = layout->owners;
    HASH_CLEAR(hh, layout->owners);
    for (struct owner *next; owner; owner = next) {
        next = owner->hh.next;
        free(owner->labels);
        free(owner);
    }
}

static gpupool_error *draw_heap(struct cli *cli, const gpupool_device_info *device,
                                gpupool_heap heap)
{
    struct layout layout = {0};
    (void)snprintf(layout.title, sizeof layout.title, "%s  %u: %s, %s heap",
                   device->properties->server, device->properties->index, device->properties->name,
                   name_of_heap(heap));
    gpupool_error *error =
        gpupool_list_layout(cli->client, device->device, heap, gather_piece, &layout);
    if (!error)
        error = gpupool_list_leases(cli->client, device->device, gather_labels, &layout);
    if (!error) {
        size_t rank = 0;
        layout.hidden_bytes = hidden_bytes_of(&layout, device, heap);
        HASH_SORT(layout.owners, compare_owners);
        for (struct owner *owner = layout.owners; owner; owner = owner->hh.next)
            owner->rank = rank++;
        if (page)
            html_add(page, &layout);
        else
            draw_layout(&layout);
        cli->item_count += !cli->json;
        drawn_count++;
    }
    layout_destroy(&layout);
    return error;
}

struct listing {
    struct cli *cli;
    const gpupool_device_properties *device;
    gpupool_heap heap;
};

static int print_piece(const gpupool_layout_info *piece, void *context)
{
    const struct listing *listing = context;
    json_t *item = output_item(listing->device->server);
    set_text(item, "device", listing->device->uuid);
    set_text(item, "heap", name_of_heap(listing->heap));
    set_text(item, "kind", piece->allocation_id ? "block" : "extent");
    set_number(item, "offset", piece->offset);
    set_number(item, "size_bytes", piece->size_bytes);
    set_number(item, "allocation_id", piece->allocation_id);
    set_number(item, "lease_id", piece->lease_id);
    set_text(item, "label", piece->label);
    output_json(listing->cli, item);
    return 0;
}

static gpupool_error *map_heap(struct cli *cli, const gpupool_device_info *device,
                               gpupool_heap heap)
{
    struct listing listing = {cli, device->properties, heap};
    if (cli->json)
        TRY(gpupool_list_layout(cli->client, device->device, heap, print_piece, &listing));
    return !cli->json || page ? draw_heap(cli, device, heap) : NULL;
}

static gpupool_error *map_device(struct cli *cli, const gpupool_server_info *server,
                                 const gpupool_device_info *device)
{
    (void)server;
    if (cli->heap)
        return map_heap(cli, device, cli->heap);
    for (size_t i = 0; i < device->heap_count; i++)
        if (device->heaps[i]->heap == GPUPOOL_HEAP_DEVICE || device->heaps[i]->reserved_bytes)
            TRY(map_heap(cli, device, device->heaps[i]->heap));
    return NULL;
}

static gpupool_error *map_into_page(struct cli *cli)
{
    struct new_file file;
    TRY(new_file_open(&file, cli->html_path));
    html_begin(page = file.stream);
    for_each_device(cli, NULL, map_device);
    html_end(page);
    TRY(new_file_close(&file, drawn_count > 0));
    if (drawn_count)
        output_warning(cli->html_path, "written");
    return NULL;
}

void run_map(struct cli *cli)
{
    output_begin(cli, "layout");
    if (cli->html_path)
        output_failure(cli, map_into_page(cli));
    else
        for_each_device(cli, NULL, map_device);
}
