/* gpupool cache: lists the cache's namespaces, each summed over all devices, or clears one. */
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/command.h"
#include "client/cli/support/json.h"
#include "client/cli/support/name_locations.h"
#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

/* ---- Listing ---- */

/* What a namespace has on one device, or on several together. */
struct share {
    char *name, *tenant;
    uint64_t entry_count, size_bytes, device_count;
};

struct shares {
    struct share *items;
    size_t count, capacity;
};

static int add_share(const gpupool_namespace_info *info, void *context)
{
    struct shares *shares = context;
    struct share share = {.name = text_of("%s", info->name),
                          .tenant = text_of("%s", info->tenant),
                          .entry_count = info->entry_count,
                          .size_bytes = info->size_bytes,
                          .device_count = 1};
    shares->items = array_grow(shares->items, sizeof share, shares->count, &shares->capacity);
    shares->items[shares->count++] = share;
    return 0;
}

static void free_shares(struct shares *shares)
{
    for (size_t i = 0; i < shares->count; i++) {
        free(shares->items[i].name);
        free(shares->items[i].tenant);
    }
    free(shares->items);
}

static void gather_shares(struct cli *cli, struct shares *shares)
{
    struct name_locations locations;
    uint64_t denying_instance = 0;
    name_locations_list(cli, &locations);
    for (size_t i = 0; i < locations.count; i++) {
        const struct name_location *location = &locations.items[i];
        /* A role holds for the whole server, so its other devices would refuse too. */
        if (location->instance_id == denying_instance)
            continue;
        gpupool_error *error =
            gpupool_list_namespaces(cli->client, location->device, add_share, shares);
        if (error)
            output_error(&cli->output, location->properties.server, error);
        if (error_is(error, STATUS_PERMISSION_DENIED))
            denying_instance = location->instance_id;
        error_free(error);
    }
    name_locations_free(&locations);
}

/* llama-8b comes before llama-70b. */
static int compare_shares(const void *first, const void *second)
{
    const struct share *a = first, *b = second;
    int order = strverscmp(a->name, b->name);
    if (order == 0)
        order = strcmp(a->tenant, b->tenant);
    return order;
}

static void show_sum(struct output *output, const struct share *sum)
{
    if (output->is_json) {
        json_t *item = new_object();
        set_text(item, "name", sum->name);
        set_text(item, "tenant", sum->tenant);
        set_number(item, "entry_count", sum->entry_count);
        set_number(item, "size_bytes", sum->size_bytes);
        set_number(item, "device_count", sum->device_count);
        output_json(output, item);
        return;
    }
    struct table *table = output_begin_row(output, NULL);
    table_cell(table, "%" PRIu64, sum->entry_count);
    table_cell(table, "%s", format_size(sum->size_bytes).text);
    table_cell(table, "%" PRIu64, sum->device_count);
    table_cell(table, "%s", sum->tenant);
    table_cell(table, "%s", sum->name);
}

static void show_sums(struct output *output, struct shares *shares)
{
    if (shares->count)
        qsort(shares->items, shares->count, sizeof *shares->items, compare_shares);
    for (size_t i = 0; i < shares->count;) {
        struct share sum = shares->items[i++];
        for (; i < shares->count && compare_shares(&sum, &shares->items[i]) == 0; i++) {
            sum.entry_count += shares->items[i].entry_count;
            sum.size_bytes += shares->items[i].size_bytes;
            sum.device_count += shares->items[i].device_count;
        }
        show_sum(output, &sum);
    }
}

static int list_namespaces(struct cli *cli)
{
    struct shares shares = {0};
    output_begin(&cli->output, "namespaces");
    cli->output.shows_servers = false; /* A row is about all of them. */
    output_headings(&cli->output,
                    (const char *[]){"ENTRIES", "SIZE", "DEVICES", "TENANT", "NAMESPACE", NULL});
    gather_shares(cli, &shares);
    show_sums(&cli->output, &shares);
    free_shares(&shares);
    return output_end(&cli->output);
}

/* ---- Clearing ---- */

static int show_cleared(const gpupool_clear_info *cleared, void *context)
{
    struct output *output = context;
    if (cleared->error) {
        output_error(output, cleared->server, cleared->error);
        return 0;
    }
    output->has_answer = true;
    if (output->is_json) {
        json_t *item = output_item(cleared->server);
        set_number(item, "entry_count", cleared->entry_count);
        set_number(item, "size_bytes", cleared->size_bytes);
        output_json(output, item);
        return 0;
    }
    output_count_item(output);
    printf("%s %s (%s) cleared from ", format_count(cleared->entry_count).text,
           cleared->entry_count == 1 ? "entry" : "entries", format_size(cleared->size_bytes).text);
    text_print_safely(stdout, cleared->server);
    putchar('\n');
    return 0;
}

static int clear_namespace(struct cli *cli, const char *name)
{
    struct output *output = &cli->output;
    output_begin(output, "servers");
    gpupool_error *error =
        gpupool_namespace_clear(cli->client, name, cli->options.tenant, show_cleared, output);
    if (output->has_failed) {
        /* Each server that it names has been reported, with its own reason. */
        error_free(error);
        output_warning(NULL, "not every server confirmed the clear, so entries may remain");
    } else {
        output_failure(output, error);
    }
    return output_end(output);
}

/* ---- The command ---- */

static gpupool_error *check_cache(struct options *options)
{
    const struct words *words = &options->operands;
    if (words->count == 0 && options->tenant)
        return error_new(STATUS_INVALID_ARGUMENT, "only cache clear takes --tenant");
    if (words->count == 0)
        return NULL;
    if (strcmp(words->items[0], "clear") != 0)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"", words->items[0]);
    if (words->count != 2 || !*words->items[1])
        return error_new(STATUS_INVALID_ARGUMENT, "cache clear needs one NAME");
    if (options->device)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "cache clear does not take --device, since it clears all of them");
    return name_check(words->items[1]);
}

static int run_cache(struct cli *cli)
{
    if (cli->options.operands.count == 0)
        return list_namespaces(cli);
    return clear_namespace(cli, cli->options.operands.items[1]);
}

const struct command cache_command = {
    .name = "cache",
    .summary = "list the cache's namespaces, or clear one",
    .details = "A clear goes to every server, and fails unless each of them confirms it.",
    .flags = TAKES(DEVICE) | TAKES(TENANT),
    .operands = {"[clear NAME]"},
    .completion = "clear",
    .takes_any_count = true,
    .check = check_cache,
    .run = run_cache,
};
