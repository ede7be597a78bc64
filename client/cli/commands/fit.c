/* gpupool fit: lists the devices on which a reservation would be granted. It changes nothing. */
#include "client/cli/support/command.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/json.h"
#include "common/units.h"

struct search {
    struct cli *cli;
    size_t unreached_count;
    bool has_hung_server;

    /* If nothing has fitted: figures of all the devices that meet the conditions. */
    size_t suited_count, fitting_count;
    uint64_t most_room_bytes, most_reservable_bytes, most_allowance_bytes;
    gpupool_device_properties roomiest;
};

static int show_fit(const gpupool_fit_info *fit, void *context)
{
    struct search *search = context;
    struct cli *cli = search->cli;
    if (!fit->device) {
        search->unreached_count++;
        if (error_is(fit->server->error, STATUS_DEADLINE_EXCEEDED))
            search->has_hung_server = true;
        output_error(&cli->output, fit->server->server, fit->server->error);
    } else if (cli->output.is_json) {
        json_t *item = device_json(fit->server, fit->device);
        set_number(item, "room_bytes", fit->room_bytes);
        output_json(&cli->output, item);
    } else {
        struct table *table = output_begin_row(&cli->output, fit->server->server);
        table_cell(table, "%u", fit->device->properties->index);
        table_cell(table, "%s", fit->device->properties->uuid);
        table_cell(table, "%s", format_size(fit->room_bytes).text);
        table_cell(table, "%s", fit->device->properties->name);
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
    if (fit->room_bytes >= search->cli->options.size_bytes)
        search->fitting_count++;
    search->most_reservable_bytes = max_u64(search->most_reservable_bytes, stats->reservable_bytes);
    search->most_allowance_bytes = max_u64(search->most_allowance_bytes, stats->allowance_bytes);
    /* The roomiest comes last. */
    search->most_room_bytes = fit->room_bytes;
    search->roomiest = *fit->device->properties;
    return 0;
}

/* Says why nothing fitted. For that it asks again, about every device that meets the conditions,
 * however full. It does not ask again if a server hangs. */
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
    if (search->most_reservable_bytes < search->cli->options.size_bytes)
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

static gpupool_error *check_fit(struct options *options)
{
    return parse_size(options->operands.items[0], &options->size_bytes);
}

static int run_fit(struct cli *cli)
{
    struct search search = {.cli = cli};
    gpupool_fit_options options = options_fit_conditions(&cli->options);
    output_begin(&cli->output, "devices");
    output_headings(&cli->output, (const char *[]){"DEVICE", "UUID", "ROOM", "NAME", NULL});
    gpupool_error *error =
        gpupool_list_fits(cli->client, cli->options.size_bytes, &options, show_fit, &search);
    cli->output.has_answer =
        cli->output.item_count || search.unreached_count < gpupool_server_count(cli->client);
    if (!error && cli->output.item_count == 0 && cli->output.has_answer) {
        struct formatted size = format_size(cli->options.size_bytes);
        error = explain(&search, options);
        if (options.count > 1)
            error = error_wrap(error, "%s does not fit on %zu devices", size.text, options.count);
        else
            error = error_wrap(error, "%s fits nowhere", size.text);
    }
    output_failure(&cli->output, error);
    return output_end(&cli->output);
}

const struct command fit_command = {
    .name = "fit",
    .summary = "list the devices where it fits, the tightest first",
    .details = "Example: gpupool fit 40GiB --count 2 --same-host --bf16",
    .flags = FIT_CONDITION_FLAGS,
    .operands = {"SIZE"},
    .check = check_fit,
    .run = run_fit,
};
