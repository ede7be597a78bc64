/* gpupool rm: deletes the names that are given, or with --unused all that nobody holds. */
#include <string.h>

#include "client/cli/support/command.h"
#include "client/cli/support/name_locations.h"
#include "client/cli/support/strings.h"

static gpupool_error *delete_at(struct cli *cli, const struct name_location *location,
                                const char *name)
{
    if (cli->options.unused)
        TRY(gpupool_name_delete_unused(cli->client, location->device, name, location->tenant));
    else
        TRY(gpupool_name_delete(cli->client, location->device, name, location->tenant));
    report_name(cli, location, name, "deleted from", GPUPOOL_UNLIMITED);
    return NULL;
}

static gpupool_error *delete_named(struct cli *cli, struct name_locations *locations,
                                   const char *name)
{
    const struct name_location *location = NULL;
    if (!name_locations_look_up(cli, locations, name))
        return NULL;
    TRY(name_locations_find(locations, name, &location));
    return delete_at(cli, location, name);
}

struct unheld_names {
    const char *tenant;
    struct words names;
};

static int note_unheld(const gpupool_name_info *name, void *context)
{
    struct unheld_names *unheld = context;
    if (name->sealed && !name->holder_count && strcmp(name->tenant, unheld->tenant) == 0)
        words_add(&unheld->names, text_of("%s", name->name));
    return 0;
}

/* It is no failure if the name is mapped, or has been opened or evicted since it was listed. */
static gpupool_error *delete_if_unused(struct cli *cli, const struct name_location *location,
                                       const char *name)
{
    gpupool_error *error = delete_at(cli, location, name);
    if (!error_is(error, STATUS_WRONG_STATE) && !error_is(error, STATUS_NOT_FOUND))
        return error;
    error_free(error);
    return NULL;
}

static gpupool_error *delete_all_unused(struct cli *cli, const struct name_location *location)
{
    struct unheld_names unheld = {.tenant = location->tenant};
    gpupool_error *error = gpupool_list_names(cli->client, location->device, note_unheld, &unheld);
    for (size_t i = 0; i < unheld.names.count && !error; i++)
        error = delete_if_unused(cli, location, unheld.names.items[i]);
    words_free_all(&unheld.names);
    return error;
}

static gpupool_error *check_rm(struct options *options)
{
    if (options->operands.count == 0 && !options->unused)
        return error_new(STATUS_INVALID_ARGUMENT, "rm needs a NAME, or --unused");
    for (size_t i = 0; i < options->operands.count; i++) {
        if (!*options->operands.items[i])
            return error_new(STATUS_INVALID_ARGUMENT, "rm needs a NAME that is not empty");
        TRY(name_check(options->operands.items[i]));
    }
    return NULL;
}

static void delete_names(struct cli *cli, struct name_locations *locations)
{
    const struct words *names = &cli->options.operands;
    if (names->count > 0) {
        for (size_t i = 0; i < names->count; i++)
            output_failure(&cli->output, delete_named(cli, locations, names->items[i]));
        return;
    }
    INVARIANT(cli->options.unused);
    for (size_t i = 0; i < locations->count; i++)
        output_failure(&cli->output, delete_all_unused(cli, &locations->items[i]));
}

static int run_rm(struct cli *cli)
{
    struct name_locations locations;
    output_begin(&cli->output, "names");
    if (name_locations_list(cli, &locations))
        delete_names(cli, &locations);
    name_locations_free(&locations);
    return output_end(&cli->output);
}

const struct command rm_command = {
    .name = "rm",
    .summary = "delete names; their holders keep their memory",
    .flags = TAKES(DEVICE) | TAKES(TENANT) | TAKES(UNUSED),
    .operands = {"NAME..."},
    .takes_any_count = true,
    .check = check_rm,
    .run = run_rm,
};
