/* gpupool run: holds a reservation while a command runs. Stdout is the command's alone. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/cli.h"
#include "client/cli/interrupt.h"
#include "client/cli/job.h"
#include "common/address.h"
#include "common/limits.h"
#include "common/random.h"
#include "common/text.h"

#define FIRST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE (2 * SECOND)
#define CHECK_INTERVAL (100 * MILLISECOND)
enum { PATIENCE_SECONDS = 1 };

struct run {
    struct cli *cli;
    gpupool_lease **leases; /* One that has been reported lost is NULL. */
    size_t count;
    /* For the command's environment. NULL while they are empty. */
    char *gpus, *lease_list;
};

/* Adds to a comma-separated list, and takes the item. */
static void append(char **list, char *item)
{
    char *before = *list;
    *list = text_of("%s%s%s", before ? before : "", before ? "," : "", item);
    free(before);
    free(item);
}

/* The command may change its folder, and must still reach the same sockets. */
static char *anchored(const char *server)
{
    struct address address = {0};
    error_free(address_parse(server, &address));
    char *folder = address_is_unix(&address) && address.path[0] != '/' ? getcwd(NULL, 0) : NULL;
    bool fits = folder && strlen(folder) + 1 + strlen(address.path) < sizeof address.path;
    char *text = fits ? text_of("unix:%s/%s", folder, address.path) : text_of("%s", server);
    free(folder);
    return text;
}

gpupool_error *check_run(struct cli *cli)
{
    if (cli->size_bytes == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "--reserve: it must be more than 0");
    const char *given = cli->servers ? cli->servers : text_from_environment("GPUPOOL_SERVERS");
    char *copy = text_of("%s", given ? given : ""), *rest = copy, *servers = NULL;
    for (const char *item; (item = text_next_item(&rest));)
        append(&servers, anchored(item));
    free(copy);
    free(cli->servers);
    cli->servers = servers;
    return NULL;
}

/* Only exec can tell for sure, but a typing error should not wait its turn for a GPU first. */
static bool is_missing(const char *program)
{
    const char *path = getenv("PATH");
    if (strchr(program, '/'))
        return access(program, F_OK) != 0 && errno == ENOENT;
    if (!path)
        return false;
    char *copy = text_of("%s", path), *rest = copy;
    bool is_found = false;
    for (const char *folder; !is_found && (folder = strsep(&rest, ":"));) {
        char *file = text_of("%s/%s", *folder ? folder : ".", program);
        is_found = access(file, F_OK) == 0;
        free(file);
    }
    free(copy);
    return !is_found;
}

/* ---- Reserving ---- */

static gpupool_error *reserve_now(struct run *run)
{
    const struct cli *cli = run->cli;
    char program[MAX_LABEL_BYTES], *safe = or_exit(text_escape(basename(cli->operands.items[0])));
    text_copy(program, sizeof program, safe);
    free(safe);
    gpupool_lease_options lease = {.struct_size = sizeof lease,
                                   .labels = &(gpupool_label){"command", program},
                                   .label_count = 1,
                                   .external = !cli->remote};
    gpupool_fit_options fit = fit_options_of(cli);
    fit.local = !cli->remote;
    fit.same_host |= !cli->remote;
    return gpupool_reserve(cli->client, cli->size_bytes, &fit, &lease, run->leases);
}

static bool may_pass(const gpupool_error *error)
{
    return error_is(error, STATUS_OUT_OF_MEMORY) || error_is(error, STATUS_QUOTA_EXCEEDED) ||
           error_is(error, STATUS_SHUTTING_DOWN) || error_is_transport(error);
}

static void say_waiting(const struct cli *cli, const gpupool_error *error)
{
    char *subject = text_of("waiting up to %s", format_duration(cli->wait).text);
    output_warning(subject, gpupool_error_message(error));
    free(subject);
}

static gpupool_error *reserve(struct run *run)
{
    uint64_t deadline = monotonic_ns() + run->cli->wait;
    for (uint64_t pause = FIRST_PAUSE;; pause = min_u64(2 * pause, LONGEST_PAUSE)) {
        gpupool_error *error = reserve_now(run);
        uint64_t left = subtract_floor(deadline, monotonic_ns());
        if (!may_pass(error) || run->cli->wait == 0)
            return error;
        if (left == 0)
            return error_wrap(error, "gave up after %s", format_duration(run->cli->wait).text);
        if (pause == FIRST_PAUSE)
            say_waiting(run->cli, error);
        gpupool_error_free(error);
        TRY(interrupt_check());
        /* At random, so that those who wait do not all ask at once. */
        poll(NULL, 0, (int)(min_u64(pause / 2 + random_u64() % (pause / 2), left) / MILLISECOND));
        TRY(interrupt_check());
    }
}

/* ---- The command's environment ---- */

static bool is_local_gpu(const gpupool_device_properties *device)
{
    struct address address = {0};
    error_free(address_parse(device->server, &address));
    return device->kind == GPUPOOL_DEVICE_CUDA && address_is_local(&address);
}

static void report_lease(struct cli *cli, uint64_t id, const gpupool_device_properties *device)
{
    if (cli->json) {
        json_t *item = output_item(device->server);
        set_number(item, "id", id);
        set_text(item, "device", device->uuid);
        output_json(cli, item);
        return;
    }
    char *text =
        text_of("lease %" PRIu64 " reserves %s on device %u (%s) of %s", id,
                format_size(cli->size_bytes).text, device->index, device->name, device->server);
    cli->item_count++;
    output_warning(NULL, text);
    free(text);
}

static gpupool_error *set_environment(struct run *run)
{
    struct cli *cli = run->cli;
    gpupool_device_properties device = {.struct_size = sizeof device};
    for (size_t i = 0; i < run->count; i++) {
        uint64_t id = gpupool_lease_id(run->leases[i]);
        TRY(gpupool_get_device_properties(cli->client, gpupool_lease_device(run->leases[i]),
                                          &device));
        append(&run->lease_list, text_of("%" PRIu64 "@%s", id, device.server));
        if (is_local_gpu(&device))
            append(&run->gpus, text_of("%s", device.uuid));
        report_lease(cli, id, &device);
    }
    /* Memory on other machines says nothing about which of this one's GPUs the command may use. */
    if (run->gpus || !cli->remote)
        setenv("CUDA_VISIBLE_DEVICES", run->gpus ? run->gpus : "", 1);
    setenv("GPUPOOL_LEASES", run->lease_list, 1);
    setenv("GPUPOOL_SERVERS", cli->servers ? cli->servers : device.server, 1);
    return NULL;
}

/* ---- Running ---- */

/* Gives whether a lease has been lost since the last call. */
static bool report_losses(struct run *run)
{
    bool has_loss = false;
    for (size_t i = 0; i < run->count; i++) {
        gpupool_error *loss = run->leases[i] ? gpupool_lease_check(run->leases[i]) : NULL;
        if (!loss)
            continue;
        output_warning(run->cli->outlives_lease ? "the command goes on without its reservation"
                                                : "stopping the command",
                       gpupool_error_message(loss));
        gpupool_error_free(loss);
        run->leases[i] = NULL;
        has_loss = true;
    }
    return has_loss;
}

static int supervise(struct run *run)
{
    struct job job;
    bool is_stopped = false;
    int status;
    gpupool_error *error = job_start(run->cli->operands.items, run->cli->grace, &job);
    if (error) {
        output_warning(NULL, gpupool_error_message(error));
        gpupool_error_free(error);
        return EXIT_CANNOT_EXECUTE;
    }
    while (!job_wait(&job, CHECK_INTERVAL, &status)) {
        if (report_losses(run) && !run->cli->outlives_lease) {
            job_stop(&job);
            is_stopped = true;
        }
    }
    /* However politely it went, it did not finish its work. */
    return is_stopped && status == EXIT_OK ? EXIT_FAILED : status;
}

static gpupool_error *prepare(struct run *run)
{
    interrupt_catch(PATIENCE_SECONDS);
    TRY(reserve(run));
    TRY(set_environment(run));
    return interrupt_check();
}

/* Disconnecting releases the leases. */
void run_reserved(struct cli *cli)
{
    const char *program = cli->operands.items[0];
    struct run run = {.cli = cli, .count = max_u64(cli->count, 1)};
    bool has_program = !is_missing(program);
    run.leases = or_exit(calloc(run.count, sizeof *run.leases));
    output_begin(cli, "leases");
    cli->stream = stderr;
    output_failure(cli, has_program
                            ? prepare(&run)
                            : error_new(STATUS_NOT_FOUND, "%s: command not found", program));
    if (output_end(cli) == EXIT_OK)
        cli->status = supervise(&run);
    else if (!has_program)
        cli->status = EXIT_NOT_FOUND;
    free(run.lease_list);
    free(run.gpus);
    free(run.leases);
}
