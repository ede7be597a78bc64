#include "client/cli/commands/map/layout.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/device_format.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/strings.h"
#include "common/base.h"

static void add_item(struct layout_items *list, struct layout_item item)
{
    list->items = array_grow(list->items, sizeof item, list->count, &list->capacity);
    list->items[list->count++] = item;
}

static int compare_lease_ids(const struct owner *a, const struct owner *b)
{
    return compare_u64(a->lease_id, b->lease_id);
}

TREE_DEFINE(owner_tree, owner, in_layout, compare_lease_ids)

static struct owner *find_owner(const struct layout *layout, uint64_t lease_id)
{
    return RB_FIND(owner_tree, &layout->by_lease_id, &(struct owner){.lease_id = lease_id});
}

static struct owner *add_owner(struct layout *layout, uint64_t lease_id)
{
    struct owner *owner = or_exit(calloc(1, sizeof *owner));
    owner->lease_id = lease_id;
    if (lease_id == 0)
        owner->labels = text_of("held by a name, or orphaned");
    RB_INSERT(owner_tree, &layout->by_lease_id, owner);
    layout->owners = array_grow(layout->owners, sizeof(struct owner *), layout->owner_count,
                                &layout->owner_capacity);
    owner->rank = layout->owner_count++;
    layout->owners[owner->rank] = owner;
    return owner;
}

static void add_extent(struct layout *layout, const gpupool_layout_info *info)
{
    add_item(&layout->extents, (struct layout_item){.offset = info->offset,
                                                    .position = layout->reserved_bytes,
                                                    .size_bytes = info->size_bytes});
    layout->reserved_bytes += info->size_bytes;
}

/* A block is listed after the extent in which it starts. If the pool changed between two pages of
 * the list, that extent may be missing, and the block is left out. */
static void add_block(struct layout *layout, const gpupool_layout_info *info)
{
    if (layout->extents.count == 0)
        return;
    const struct layout_item *extent = &layout->extents.items[layout->extents.count - 1];
    if (info->offset < extent->offset || info->offset - extent->offset >= extent->size_bytes)
        return;

    struct layout_item block = {.offset = info->offset,
                                .position = extent->position + (info->offset - extent->offset),
                                .size_bytes = info->size_bytes,
                                .allocation_id = info->allocation_id,
                                .owner = find_owner(layout, info->lease_id)};
    if (!block.owner)
        block.owner = add_owner(layout, info->lease_id);
    if (*info->label)
        block.label = or_exit(strdup(info->label));
    block.owner->bytes += info->size_bytes;
    block.owner->block_count++;
    layout->active_bytes += info->size_bytes;
    add_item(&layout->blocks, block);
}

static int gather_item(const gpupool_layout_info *info, void *layout)
{
    if (info->allocation_id)
        add_block(layout, info);
    else
        add_extent(layout, info);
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
    /* A user is shown only its own tenant. */
    bool may_be_user = has_tenants(device) && device->tenant_count == 1;
    for (size_t i = 0; may_be_user && i < device->heap_count; i++)
        if (device->heaps[i]->heap == heap)
            return subtract_floor(device->heaps[i]->active_bytes, layout->active_bytes);
    return 0;
}

/* Equals keep their order. */
static int compare_owners(const void *first, const void *second)
{
    const struct owner *a = *(struct owner *const *)first, *b = *(struct owner *const *)second;
    return a->bytes == b->bytes ? compare_u64(a->rank, b->rank) : compare_u64(b->bytes, a->bytes);
}

static void rank_owners(struct layout *layout)
{
    if (layout->owner_count == 0)
        return;
    qsort(layout->owners, layout->owner_count, sizeof(struct owner *), compare_owners);
    for (size_t i = 0; i < layout->owner_count; i++)
        layout->owners[i]->rank = i;
}

gpupool_error *layout_gather(gpupool_client *client, const gpupool_device_info *device,
                             gpupool_heap heap, struct layout *out)
{
    const gpupool_device_properties *properties = device->properties;
    *out = (struct layout){0};
    (void)snprintf(out->title, sizeof out->title, "%s  %u: %s, %s heap", properties->server,
                   properties->index, properties->name, name_of_heap(heap));
    TRY(gpupool_list_layout(client, device->device, heap, gather_item, out));
    TRY(gpupool_list_leases(client, device->device, gather_labels, out));
    out->hidden_bytes = hidden_bytes_of(out, device, heap);
    if (heap == GPUPOOL_HEAP_DEVICE)
        out->cache_bytes = device->stats->cache_reserved_bytes;
    rank_owners(out);
    return NULL;
}

void layout_destroy(struct layout *layout)
{
    for (size_t i = 0; i < layout->blocks.count; i++)
        free(layout->blocks.items[i].label);
    free(layout->blocks.items);
    free(layout->extents.items);
    for (size_t i = 0; i < layout->owner_count; i++) {
        free(layout->owners[i]->labels);
        free(layout->owners[i]);
    }
    free(layout->owners);
}
