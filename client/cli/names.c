/* gpupool names and rm. */
#include <stdlib.h>
#include <string.h>

#include "client/cli/places.h"

struct entry {
    gpupool_name_info info; /* With copies of its name and its tenant, and no labels. */
    char *server;
    uint32_t index;
    size_t arrival;
};

static struct {
    struct entry *items;
    size_t count, capacity;
} entries;

struct listing {
    struct cli *cli;
    const gpupool_device_properties *device;
};

static json_t *name_json(const gpupool_device_properties *device, const gpupool_name_info *name)
{
    json_t *item = output_item(device->server);
    set_number(item, "id", name->id);
    set_text(item, "name", name->name);
    set_text(item, "device", device->uuid);
    set_text(item, "tenant", name->tenant);
    set_flag(item, "sealed", name->sealed);
    set_number(item, "writer_lease_id", name->writer_lease_id);
    json_object_set_new(item, "labels", labels_json(name->labels, name->label_count));
    set_text(item, "created_at", format_time((uint64_t)name->created_at_ns).text);
    set_number(item, "size_bytes", name->size_bytes);
    set_number(item, "active_bytes", name->active_bytes);
    set_number(item, "allocation_count", name->allocation_count);
    set_number(item, "metadata_bytes", name->metadata_bytes);
    set_number(item, "holder_count", name->holder_count);
    set_flag(item, "keep", name->keep);
    set_seconds(item, "linger", name->linger_ms);
    set_seconds(item, "expires_in", name->expires_in_ms);
    return item;
}

static int take_name(const gpupool_name_info *name, void *context)
{
    const struct listing *listing = context;
    if (listing->cli->json) {
        output_json(listing->cli, name_json(listing->device, name));
        return 0;
    }
    if (entries.count == entries.capacity) {
        entries.capacity = 2 * entries.capacity + 64;
        entries.items =
            or_exit(reallocarray(entries.items, entries.capacity, sizeof *entries.items));
    }
    struct entry entry = {*name, text_of("%s", listing->device->server), listing->device->index,
                          entries.count};
    entry.info.name = text_of("%s", name->name);
    entry.info.tenant = text_of("%s", name->tenant);
    entry.info.labels = NULL;
    entries.items[entries.count++] = entry;
    return 0;
}

static gpupool_error *list_names(struct cli *cli, const gpupool_server_info *server,
                                 const gpupool_device_info *device)
{
    (void)server;
    return gpupool_list_names(cli->client, device->device, take_name,
                              &(struct listing){cli, device->properties});
}

/* shard-2 comes before shard-10. */
static int compare_entries(const void *first, const void *second)
{
    const struct entry *a = first, *b = second;
    int order = strverscmp(a->info.name, b->info.name);
    if (order == 0)
        order = strcmp(a->info.tenant, b->info.tenant);
    return order ? order : compare_u64(a->arrival, b->arrival);
}

static void show_entry(struct cli *cli, const struct entry *entry)
{
    const gpupool_name_info *name = &entry->info;
    output_begin_row(cli, entry->server);
    table_cell(&cli->table, "%u", entry->index);
    table_cell(&cli->table, "%s", format_size(name->size_bytes).text);
    table_cell(&cli->table, "%" PRIu64, name->holder_count);
    if (name->expires_in_ms != GPUPOOL_UNLIMITED)
        table_cell(&cli->table, "expires-in-%s",
                   format_duration(name->expires_in_ms * MILLISECOND).text);
    else
        table_cell(&cli->table, "%s", !name->sealed ? "writing" : name->keep ? "kept" : "held");
    table_cell(&cli->table, "%s", name->tenant);
    table_cell(&cli->table, "%s", name->name);
}

void run_names(struct cli *cli)
{
    output_begin(cli, "names");
    for_each_device(cli,
                    (const char *[]){"DEVICE", "SIZE", "HOLDERS", "STATE", "TENANT", "NAME", NULL},
                    list_names);
    if (entries.count)
        qsort(entries.items, entries.count, sizeof *entries.items, compare_entries);
    for (size_t i = 0; i < entries.count; i++) {
        show_entry(cli, &entries.items[i]);
        free((char *)entries.items[i].info.name);
        free((char *)entries.items[i].info.tenant);
        free(entries.items[i].server);
    }
    free(entries.items);
}

gpupool_error *check_rm(struct cli *cli)
{
    return name_check(cli->operands.items[0]);
}

static gpupool_error *delete_name(struct cli *cli, const struct places *places, const char *name)
{
    const struct place *place = NULL;
    TRY(places_find(places, name, &place));
    TRY(gpupool_name_delete(cli->client, place->device, name, place->tenant));
    report_name(cli, place, name, "deleted from", GPUPOOL_UNLIMITED);
    return NULL;
}

void run_rm(struct cli *cli)
{
    struct places places;
    output_begin(cli, "names");
    if (places_survey(cli, cli->operands.items[0], &places))
        output_failure(cli, delete_name(cli, &places, cli->operands.items[0]));
    places_free(&places);
}
