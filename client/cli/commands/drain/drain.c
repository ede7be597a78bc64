/* gpupool drain: waits until one server holds nothing, and has it empty its vault and stop. */
#include <poll.h>
#include <stdlib.h>

#include "client/cli/commands/drain/holdings.h"
#include "client/cli/support/command.h"
#include "client/cli/support/connect.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/json.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

/* Each call drains for DRAIN_MS more, so the daemon soon serves again if this process is killed. */
enum { DRAIN_MS = 5000, LISTING_MS = 60000, POLL_MS = 100 };

/* A daemon gives up on stopping in good order well before this. */
#define STOP_LIMIT (30 * SECOND)

struct drain {
    struct cli *cli;
    char *server; /* NULL until it has answered. */
    uint64_t instance_id;
    size_t device; /* Any of its devices stands for the server. */
    gpupool_drain_info state;
    struct holdings holdings;
    bool is_gone;
};

static gpupool_error *note_server(struct visit *visit)
{
    struct drain *drain = visit->context;
    if (!drain->server) {
        drain->server = text_of("%s", visit->server->server);
        drain->instance_id = visit->server->instance_id;
        drain->device = visit->device->device;
    }
    return NULL;
}

static gpupool_error *ask(struct drain *drain, uint64_t duration_ms, bool force)
{
    return gpupool_drain(drain->cli->client, drain->device, duration_ms, force, &drain->state);
}

/* ---- Until the daemon agrees to stop ---- */

static void announce(const struct drain *drain, const char *action)
{
    char *counts = holdings_text(&drain->state), *line = text_of("%s %s", action, counts);
    output_warning(drain->server, line);
    free(line);
    free(counts);
}

static void show_holdings(struct drain *drain, const char *action)
{
    announce(drain, action);
    holdings_list(drain->cli, &drain->holdings);
}

static bool may_go_on(const struct drain *drain)
{
    return !drain->state.stopping && !drain->cli->output.has_failed && !is_interrupted();
}

static uint64_t wait_time(const struct cli *cli)
{
    if (has_flag(cli->given_flags, FLAG_WAIT) || cli->options.force)
        return cli->options.wait;
    return UINT64_MAX;
}

static gpupool_error *wait_until_empty(struct drain *drain)
{
    uint64_t deadline = add_ceiling(monotonic_ns(), wait_time(drain->cli));
    show_holdings(drain, "waiting for");
    while (may_go_on(drain) && monotonic_ns() < deadline) {
        gpupool_drain_info before = drain->state;
        poll(NULL, 0, POLL_MS);
        if (is_interrupted())
            break;
        TRY(ask(drain, DRAIN_MS, false));
        if (!drain->state.stopping && (drain->state.lease_count != before.lease_count ||
                                       drain->state.name_count != before.name_count))
            announce(drain, "waiting for");
    }
    return NULL;
}

/* Only what has been listed may be discarded, so the drain must keep anything new out meanwhile. */
static gpupool_error *list_and_discard(struct drain *drain)
{
    uint64_t deadline = monotonic_ns() + LISTING_MS * MILLISECOND;
    TRY(ask(drain, LISTING_MS, false));
    if (drain->state.stopping)
        return NULL;
    show_holdings(drain, "discarding");
    if (may_go_on(drain) && monotonic_ns() < deadline)
        return ask(drain, DRAIN_MS, true);
    return NULL;
}

/* Afterwards the daemon is either stopping or serving, unless a call fails. */
static gpupool_error *empty_or_give_up(struct drain *drain)
{
    TRY(ask(drain, DRAIN_MS, false));
    if (may_go_on(drain) && wait_time(drain->cli))
        TRY(wait_until_empty(drain));
    if (may_go_on(drain) && drain->cli->options.force)
        TRY(list_and_discard(drain));
    else if (may_go_on(drain))
        show_holdings(drain, "giving up on");
    if (!drain->state.stopping)
        TRY(ask(drain, 0, false));
    if (drain->state.stopping)
        return NULL;
    if (!may_go_on(drain) || drain->cli->options.force)
        return error_new(STATUS_CANCELLED, "%s: the drain is called off, and it serves again",
                         drain->server);
    return error_new(STATUS_WRONG_STATE,
                     "%s: it is still in use, and serves again; wait longer, or discard what it "
                     "holds with --force",
                     drain->server);
}

/* ---- Until it is gone ---- */

/* A container's supervisor may have started another daemon already. */
static int note_if_gone(const gpupool_server_info *server, void *context)
{
    struct drain *drain = context;
    if (server->error)
        drain->is_gone = error_is(server->error, STATUS_UNAVAILABLE);
    else
        drain->is_gone = server->instance_id != drain->instance_id;
    return 0;
}

static gpupool_error *wait_until_gone(struct drain *drain)
{
    struct cli *cli = drain->cli;
    uint64_t deadline = monotonic_ns() + STOP_LIMIT;
    while (!drain->is_gone) {
        if (monotonic_ns() >= deadline)
            return error_new(STATUS_INTERNAL, "%s: it agreed to stop, but is still there after %s",
                             drain->server, format_duration(STOP_LIMIT).text);
        poll(NULL, 0, POLL_MS);
        /* A client that knows of the vault would wait for the daemon to come back. */
        gpupool_disconnect(cli->client);
        cli->client = NULL;
        TRY(connect_to_servers(cli));
        TRY(gpupool_list_servers(cli->client, note_if_gone, drain));
    }
    return NULL;
}

/* ---- The command ---- */

static void report(struct drain *drain)
{
    struct output *output = &drain->cli->output;
    bool is_empty = drain->state.lease_count == 0 && drain->state.name_count == 0;
    if (output->is_json) {
        json_t *item = output_item(drain->server);
        set_flag(item, "stopped", drain->is_gone);
        set_number(item, "lease_count", drain->state.lease_count);
        set_number(item, "name_count", drain->state.name_count);
        if (is_empty) {
            json_array_clear(drain->holdings.leases);
            json_array_clear(drain->holdings.names);
        }
        json_object_set(item, "leases", drain->holdings.leases);
        json_object_set(item, "names", drain->holdings.names);
        output_json(output, item);
    } else if (drain->is_gone) {
        char *counts = holdings_text(&drain->state);
        output_count_item(output);
        text_print_safely(stdout, drain->server);
        if (is_empty)
            printf(" is drained, and has stopped\n");
        else
            printf(" has discarded %s, and has stopped\n", counts);
        free(counts);
    }
}

static void drain_server(struct drain *drain)
{
    interrupt_catch();
    gpupool_error *error = empty_or_give_up(drain);
    if (!error)
        error = wait_until_gone(drain);
    if (error)
        output_error(&drain->cli->output, drain->server, error);
    error_free(error);
    report(drain);
}

static int run_drain(struct cli *cli)
{
    if (cli->output.shows_servers) {
        output_warning(NULL, "drain stops one server, so it takes neither several nor a dns: "
                             "entry; name one with --server");
        return EXIT_USAGE;
    }
    struct drain drain = {.cli = cli,
                          .state = {.struct_size = sizeof drain.state},
                          .holdings = {new_array(), new_array()}};
    output_begin(&cli->output, "servers");
    for_each_device(cli, note_server, &drain);
    if (drain.server)
        drain_server(&drain);
    json_decref(drain.holdings.leases);
    json_decref(drain.holdings.names);
    free(drain.server);
    return output_end(&cli->output);
}

const struct command drain_command = {
    .name = "drain",
    .summary = "wait until a server holds nothing, and stop it",
    .details =
        "It is for a reboot or a driver upgrade, which no vault survives. The daemon takes no\n"
        "new memory while this waits for its leases, and for its names that are not evictable.\n"
        "It then empties its vault and exits. If this gives up or is interrupted, it serves again.",
    .flags = TAKES(WAIT) | TAKES(FORCE),
    .run = run_drain,
};
