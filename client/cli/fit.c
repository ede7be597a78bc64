/* gpupool fit: where a reservation would be granted. It changes nothing. */
#include "client/cli/cli.h"

gpupool_fit_options fit_options_of(const struct cli *cli)
{
    return (gpupool_fit_options){.struct_size = sizeof(gpupool_fit_options),
                                 .compute_capability_major = cli->capability.major,
                                 .compute_capability_minor = cli->capability.minor,
                                 .needs_bf16 = cli->needs_bf16,
                                 .needs_fp8 = cli->needs_fp8,
                                 .name = cli->name,
                                 .device = cli->device,
                                 .tenant = cli->tenant,
                                 .count = max_u64(cli->count, 1),
                                 .same_host = cli->same_host};
}

gpupool_error *check_fit(struct cli *cli)
{
    return parse_size(cli->operands.items[0], &cli->size_bytes);
}

struct search {
    struct cli *cli;
    size_t silent_count;
    bool has_hung_server;

    /* Of the devices that meet the conditions, once nothing has fitted. */
    size_t suited_count, fitting_count;
    uint64_t most_room_bytes, most_reservable_bytes, most_allowance_bytes;
    gpupool_device_properties roomiest;
};

static int show_fit(const gpupool_fit_info *fit, void *context)
{
    struct search *search = context;
    struct cli *cli = search->cli;
    if (!fit->device) {
        search->silent_count++;
        search->has_hung_server |= error_is(fit->server->error, STATUS_DEADLINE_EXCEEDED);
        output_error(cli, fit->server->server, fit->server->error);
    } else if (cli->json) {
        json_t *item = device_json(fit->server, fit->device);
        set_number(item, "room_bytes", fit->room_bytes);
        output_json(cli, item);
    } else {
        output_begin_row(cli, fit->server->server);
        table_cell(&cli->table, "%u", fit->device->properties->index);
        table_cell(&cli->table, "%s", fit->device->properties->uuid);
        table_cell(&cli->table, "%s", format_size(fit->room_bytes).text);
        table_cell(&cli->table, "%s", fit->device->properties->name);
    }
    return 0;
}

static int note_room(const gpupool_fit_info *fit, void *context)
{
    struct search *search = context;
    if (!fit->device)
        return 0;
    const gpupool_memory_stats *stats = fit->device->stats;
    search->suited_count++;
    search->fitting_count += fit->room_bytes >= search->cli->size_bytes;
    search->most_reservable_bytes = max_u64(search->most_reservable_bytes, stats->reservable_bytes);
    search->most_allowance_bytes = max_u64(search->most_allowance_bytes, stats->allowance_bytes);
    /* The roomiest comes last. */
    search->most_room_bytes = fit->room_bytes;
    search->roomiest = *fit->device->properties;
    return 0;
}

/* From a second look, which takes in every device that meets the conditions however full. */
static gpupool_error *explain(struct search *search, gpupool_fit_options options)
{
    size_t wanted = options.count;
    if (search->has_hung_server)
        return error_new(STATUS_OUT_OF_MEMORY, "the servers that answered have too little room");
    options.count = 1;
    TRY(gpupool_list_fits(search->cli->client, 0, &options, note_room, search));
    if (search->suited_count == 0)
        return error_new(STATUS_NOT_FOUND, "no working device meets the conditions");
    if (search->fitting_count >= wanted && options.same_host)
        return error_new(STATUS_OUT_OF_MEMORY, "it fits on %zu, but not on %zu of one server",
                         search->fitting_count, wanted);
    if (search->fitting_count)
        return error_new(STATUS_OUT_OF_MEMORY, "it fits on only %zu", search->fitting_count);
    if (search->most_reservable_bytes < search->cli->size_bytes)
        return error_new(STATUS_OUT_OF_MEMORY, "the most room is %s, on device %u of %s",
                         format_size(search->most_room_bytes).text, search->roomiest.index,
                         search->roomiest.server);
    if (search->most_allowance_bytes == 0)
        return error_new(STATUS_QUOTA_EXCEEDED,
                         "there is room, but this caller may take none: its quota is used up, it "
                         "is an observer, or the server is shutting down");
    return error_new(STATUS_QUOTA_EXCEEDED, "there is room, but the quota leaves at most %s",
                     format_size(search->most_room_bytes).text);
}

void run_fit(struct cli *cli)
{
    struct search search = {.cli = cli};
    gpupool_fit_options options = fit_options_of(cli);
    output_begin(cli, "devices");
    output_headings(cli, (const char *[]){"DEVICE", "UUID", "ROOM", "NAME", NULL});
    gpupool_error *error =
        gpupool_list_fits(cli->client, cli->size_bytes, &options, show_fit, &search);
    cli->has_answer = cli->item_count || search.silent_count < gpupool_server_count(cli->client);
    if (!error && cli->item_count == 0 && cli->has_answer) {
        struct formatted size = format_size(cli->size_bytes);
        error = explain(&search, options);
        error = options.count > 1
                    ? error_wrap(error, "%s does not fit on %zu devices", size.text, options.count)
                    : error_wrap(error, "%s fits nowhere", size.text);
    }
    output_failure(cli, error);
}
