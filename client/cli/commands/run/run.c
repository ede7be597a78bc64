/* gpupool run: holds a reservation while a command runs. Stdout belongs to the command alone.
 *
 * It takes three processes besides the command:
 *
 *     launcher           the one that the caller started; passes signals on (launcher.h)
 *       guardian         holds the leases and watches the job (this file, job.h)
 *         command        with all that it starts, this is the job
 *         signal probe   tells which signals the job has got by itself (signal_probe.h)
 *
 * Ctrl-Z suspends all but the guardian, which goes on renewing the leases. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/commands/run/job.h"
#include "client/cli/commands/run/reserve_visible.h"
#include "client/cli/commands/run/usage_reporter.h"
#include "client/cli/support/command.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/json.h"
#include "client/cli/support/strings.h"
#include "common/address.h"
#include "common/limits.h"
#include "common/random.h"
#include "common/text.h"
#include "common/units.h"

/* With --wait, the pause between two attempts to reserve doubles from the first to the longest. */
#define FIRST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE (2 * SECOND)
/* The library has no descriptor that tells of a lost lease, so the guardian asks it this often. */
#define CHECK_INTERVAL (100 * MILLISECOND)

/* These are set before the program connects. */
static struct launcher launcher;
static struct visible_gpus visible;

struct run {
    struct cli *cli;
    gpupool_lease **leases; /* One that has been reported lost is NULL. */
    size_t count;
    /* Comma-separated lists for the command's environment. NULL while they are empty. */
    char *gpus, *lease_list, *vault_list;
};

/* ---- Before connecting ---- */

/* The command may change its folder, and must still reach the same sockets. From malloc. */
static char *with_absolute_path(const char *server)
{
    struct address address = {0};
    error_free(address_parse(server, &address));
    if (!address_is_unix(&address) || address.path[0] == '/')
        return text_of("%s", server);

    char *folder = getcwd(NULL, 0), *text;
    if (folder && strlen(folder) + strlen("/") + strlen(address.path) < sizeof address.path)
        text = text_of("unix:%s/%s", folder, address.path);
    else
        text = text_of("%s", server);
    free(folder);
    return text;
}

static void make_socket_paths_absolute(struct options *options)
{
    char *given = options_copy_servers(options), *rest = given;
    free(options->servers);
    options->servers = NULL;
    for (char *item = address_next_in_list(&rest); item; item = address_next_in_list(&rest)) {
        char *server = with_absolute_path(item);
        text_join(&options->servers, ",", "%s", server);
        free(server);
    }
    free(given);
}

static gpupool_error *check_run(struct options *options)
{
    if (options->size_bytes == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "--reserve: it must be more than 0");
    if (options->stops_on_overrun && options->remote)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "--on-overrun: with --remote, the command's use is not measured");
    make_socket_paths_absolute(options);
    return NULL;
}

/* From here on, the program is the guardian. */
static void become_guardian(void)
{
    launcher = launcher_fork_guardian();
    visible_gpus_find(&visible);
}

/* ---- Reserving ---- */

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
    while (rest && !is_found) {
        const char *folder = strsep(&rest, ":");
        char *file = text_of("%s/%s", *folder ? folder : ".", program);
        is_found = access(file, F_OK) == 0;
        free(file);
    }
    free(copy);
    return !is_found;
}

static gpupool_error *reserve_now(struct run *run)
{
    const struct cli *cli = run->cli;
    char program[MAX_LABEL_BYTES];
    char *safe = or_exit(text_escape(basename(cli->options.operands.items[0])));
    text_copy(program, sizeof program, safe);
    free(safe);
    gpupool_lease_options lease = {.struct_size = sizeof lease,
                                   .labels = &(gpupool_label){"command", program},
                                   .label_count = 1,
                                   .external = !cli->options.remote};
    gpupool_fit_options fit = options_fit_conditions(&cli->options);
    if (!cli->options.remote) {
        fit.local = true;
        fit.same_host = true;
    }
    return reserve_visible(&visible, cli->client, cli->options.size_bytes, &fit, &lease,
                           run->leases);
}

static bool is_worth_waiting(const gpupool_error *error)
{
    return error_is(error, STATUS_OUT_OF_MEMORY) || error_is(error, STATUS_QUOTA_EXCEEDED) ||
           error_is(error, STATUS_SHUTTING_DOWN) || error_is_transport(error);
}

static void say_waiting(const struct cli *cli, const gpupool_error *error)
{
    char *subject = text_of("waiting up to %s", format_duration(cli->options.wait).text);
    output_warning(subject, gpupool_error_message(error));
    free(subject);
}

static gpupool_error *reserve(struct run *run)
{
    uint64_t deadline = monotonic_ns() + run->cli->options.wait;
    for (uint64_t pause = FIRST_PAUSE;; pause = min_u64(2 * pause, LONGEST_PAUSE)) {
        gpupool_error *error = reserve_now(run);
        uint64_t left = subtract_floor(deadline, monotonic_ns());
        if (!is_worth_waiting(error) || run->cli->options.wait == 0)
            return error;
        if (left == 0)
            return error_wrap(error, "gave up after %s",
                              format_duration(run->cli->options.wait).text);
        if (pause == FIRST_PAUSE)
            say_waiting(run->cli, error);
        error_free(error);
        /* The pause is of a random length, so that those who wait do not all ask at once. */
        TRY(job_delay(&launcher, min_u64(pause / 2 + random_u64() % (pause / 2), left)));
    }
}

/* ---- The command's environment ---- */

static void report_lease(struct cli *cli, uint64_t id, const gpupool_device_properties *device)
{
    if (cli->output.is_json) {
        json_t *item = output_item(device->server);
        set_number(item, "id", id);
        set_text(item, "device", device->uuid);
        output_json(&cli->output, item);
        return;
    }
    char *text = text_of("lease %" PRIu64 " reserves %s on device %u (%s) of %s", id,
                         format_size(cli->options.size_bytes).text, device->index, device->name,
                         device->server);
    output_count_item(&cli->output);
    output_warning(NULL, text);
    free(text);
}

static gpupool_error *set_environment(struct run *run)
{
    struct cli *cli = run->cli;
    gpupool_device_properties device = {.struct_size = sizeof device};
    for (size_t i = 0; i < run->count; i++) {
        INVARIANT(run->leases[i]);
        uint64_t id = gpupool_lease_id(run->leases[i]);
        TRY(gpupool_get_device_properties(cli->client, gpupool_lease_device(run->leases[i]),
                                          &device));
        if (is_hidden_gpu(&visible, &device))
            return error_new(STATUS_UNAVAILABLE,
                             "a GPU that CUDA_VISIBLE_DEVICES hides has just appeared; try again");
        text_join(&run->lease_list, ",", "%" PRIu64 "@%s", id, device.server);
        if (gpupool_lease_has_vault(run->leases[i]))
            text_join(&run->vault_list, ",", "%" PRIu64 "@%s",
                      gpupool_lease_instance_id(run->leases[i]), device.server);
        if (is_local_gpu(&device))
            text_join(&run->gpus, ",", "%s", device.uuid);
        if (is_local_gpu(&device) && !cli->options.remote)
            usage_reporter_add(run->leases[i], device.uuid);
        report_lease(cli, id, &device);
    }
    /* Memory on other machines says nothing about which of this one's GPUs the command may use. */
    if (run->gpus || !cli->options.remote)
        setenv("CUDA_VISIBLE_DEVICES", text_or(run->gpus, ""), 1);
    setenv("GPUPOOL_LEASES", run->lease_list, 1);
    if (run->vault_list)
        setenv("GPUPOOL_VAULTS", run->vault_list, 1);
    else
        unsetenv("GPUPOOL_VAULTS");
    setenv("GPUPOOL_SERVERS", text_or(cli->options.servers, device.server), 1);
    return NULL;
}

/* ---- Running ---- */

/* Gives whether a lease has been lost since the last call. */
static bool report_losses(struct run *run)
{
    bool has_loss = false;
    for (size_t i = 0; i < run->count; i++) {
        if (!run->leases[i])
            continue;
        gpupool_error *loss = gpupool_lease_check(run->leases[i]);
        if (!loss)
            continue;
        if (run->cli->options.stops_on_loss)
            output_warning("stopping the command", gpupool_error_message(loss));
        else
            output_warning("the command goes on without its reservation",
                           gpupool_error_message(loss));
        error_free(loss);
        run->leases[i] = NULL;
        has_loss = true;
    }
    return has_loss;
}

/* Runs the job to its end, and gives the exit status. */
static int supervise(struct run *run)
{
    const struct options *options = &run->cli->options;
    struct job job;
    gpupool_error *error = job_start(&launcher, options->operands.items, options->grace, &job);
    if (error) {
        output_warning(NULL, gpupool_error_message(error));
        error_free(error);
        return EXIT_CANNOT_EXECUTE;
    }

    bool is_stopped = false;
    usage_reporter_start(options->size_bytes, options->stops_on_overrun);
    while (!job_wait(&job, CHECK_INTERVAL)) {
        bool has_loss = report_losses(run);
        if ((has_loss && options->stops_on_loss) ||
            (usage_reporter_has_seen_overrun() && options->stops_on_overrun)) {
            job_stop(&job);
            is_stopped = true;
        }
    }
    usage_reporter_stop();

    /* The program dies of the same signal once it has released the leases. */
    if (WIFSIGNALED(job.status))
        interrupt_note(WTERMSIG(job.status));
    if (!WIFEXITED(job.status))
        return EXIT_FAILED;
    /* A command that was stopped has not finished its work, even if it exits with 0. */
    if (is_stopped && WEXITSTATUS(job.status) == EXIT_OK)
        return EXIT_FAILED;
    return WEXITSTATUS(job.status);
}

static gpupool_error *prepare(struct run *run)
{
    TRY(reserve(run));
    TRY(set_environment(run));
    return job_check(&launcher);
}

/* The leases are released when main disconnects. */
static int run_with_reservation(struct cli *cli)
{
    const char *program = cli->options.operands.items[0];
    output_begin(&cli->output, "leases");
    cli->output.stream = stderr;
    if (is_missing(program)) {
        output_failure(&cli->output, error_new(STATUS_NOT_FOUND, "%s: command not found", program));
        output_end(&cli->output);
        return EXIT_NOT_FOUND;
    }

    struct run run = {.cli = cli, .count = max_u64(cli->options.count, 1)};
    run.leases = or_exit(calloc(run.count, sizeof *run.leases));
    output_failure(&cli->output, prepare(&run));
    int status = output_end(&cli->output);
    if (status == EXIT_OK)
        status = supervise(&run);
    free(run.vault_list);
    free(run.lease_list);
    free(run.gpus);
    free(run.leases);
    return status;
}

const struct command run_command = {
    .name = "run",
    .summary = "hold a reservation while a command runs",
    .details = "Example: gpupool run --reserve 20GiB --wait 10m -- python train.py --epochs 3\n\n"
               "The command gets CUDA_VISIBLE_DEVICES, GPUPOOL_LEASES and GPUPOOL_SERVERS.\n"
               "Once it has started, the exit status is its own.",
    .flags = FIT_CONDITION_FLAGS | TAKES(WAIT) | TAKES(REMOTE) | TAKES(ON_LOST) |
             TAKES(ON_OVERRUN) | TAKES(GRACE),
    .needed_flags = TAKES(RESERVE),
    .operands = {"COMMAND"},
    .takes_command = true,
    .completion = "COMMAND",
    .check = check_run,
    .before_connecting = become_guardian,
    .run = run_with_reservation,
};
