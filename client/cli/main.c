/* gpupool: reads the command line and runs a command. */
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/cli.h"
#include "common/flags.h"
#include "common/limits.h"
#include "common/text.h"

enum flag {
    FLAG_SERVER,
    FLAG_TIMEOUT,
    FLAG_JSON,
    FLAG_HELP,
    FLAG_VERSION,
    FLAG_DEVICE,
    FLAG_LEASE,
    FLAG_VERIFY,
    FLAG_VIEW,
    FLAG_HEAP,
    FLAG_HTML,
    FLAG_INTERVAL,
    FLAG_RESET_PEAKS,
    FLAG_COUNT
};

#define TAKES(flag) (1U << FLAG_##flag)
#define COMMON_FLAGS (TAKES(SERVER) | TAKES(TIMEOUT) | TAKES(JSON) | TAKES(HELP))

static const struct {
    const char *name, *value_name, *help;
} flags[FLAG_COUNT] = {
    [FLAG_SERVER] = {"server", "ADDR",
                     "unix:PATH or HOST:PORT; repeatable; replaces GPUPOOL_SERVERS"},
    [FLAG_TIMEOUT] = {"timeout", "DURATION", "each call's deadline, such as 500ms (default 10s)"},
    [FLAG_JSON] = {"json", NULL, "print one JSON object"},
    [FLAG_HELP] = {"help", NULL, "print this text"},
    [FLAG_VERSION] = {"version", NULL, "print the version"},
    [FLAG_DEVICE] = {"device", "DEVICE", "a UUID or, with one server, an index"},
    [FLAG_LEASE] = {"lease", "ID", "only this lease's"},
    [FLAG_VIEW] = {"view", "VIEW", "clika, extended or cal: the fields of that interface"},
    [FLAG_HEAP] = {"heap", "HEAP", "device, pinned, write_combined or managed"},
    [FLAG_HTML] = {"html", "FILE", "write a page that needs nothing else"},
    [FLAG_INTERVAL] = {"interval", "DURATION", "the time between two frames (default 1s)"},
    [FLAG_RESET_PEAKS] = {"reset-peaks", NULL, "then set the peaks to the present figures"},
    [FLAG_VERIFY] = {"verify", NULL, "write to both ends of every block, and check them"},
};

static const struct command {
    const char *name, *operand_name;
    void (*run)(struct cli *cli);
    unsigned flags;
    const char *help;
} commands[] = {
    {"devices", NULL, run_devices, TAKES(DEVICE), "list the devices"},
    {"stats", NULL, run_stats, TAKES(DEVICE) | TAKES(VIEW),
     "show how full they are; with --device, every counter"},
    {"leases", NULL, run_leases, TAKES(DEVICE), "list the leases and who holds them"},
    {"allocations", NULL, run_allocations, TAKES(DEVICE) | TAKES(LEASE), "list the allocations"},
    {"events", NULL, run_events, TAKES(DEVICE), "list recent refusals and lost leases"},
    {"top", NULL, run_top, TAKES(DEVICE) | TAKES(INTERVAL),
     "watch all devices and their biggest holders"},
    {"map", NULL, run_map, TAKES(DEVICE) | TAKES(HEAP) | TAKES(HTML),
     "draw the pools' extents and blocks"},
    {"trim", NULL, run_trim, TAKES(DEVICE) | TAKES(RESET_PEAKS),
     "give cached memory back to the driver"},
    {"health", NULL, run_health, 0, "check that the servers are serving"},
    {"replay", "TRACE", run_replay, TAKES(DEVICE) | TAKES(VERIFY),
     "run a recorded workload on a device"},
};

struct invocation {
    const struct command *command;
    unsigned given;
    char *servers;
};

static void print_entry(FILE *stream, const char *prefix, const char *name, const char *value,
                        const char *help)
{
    int width = fprintf(stream, "  %s%s %s", prefix, name, value ? value : "");
    (void)fprintf(stream, "%*s%s\n", width < 22 ? 22 - width : 1, "", help);
}

static void print_help(FILE *stream, const struct command *command)
{
    if (command) {
        (void)fprintf(stream, "gpupool %s [FLAGS]%s%s: %s.\n", command->name,
                      command->operand_name ? " " : "",
                      command->operand_name ? command->operand_name : "", command->help);
    } else {
        (void)fputs("gpupool shows and uses the GPU memory that gpupoold serves.\n\n"
                    "Example: gpupool stats --server gpu-1:7411 --server gpu-2:7411\n\nCommands:\n",
                    stream);
        for (size_t i = 0; i < COUNT_OF(commands); i++)
            print_entry(stream, "", commands[i].name, commands[i].operand_name, commands[i].help);
    }
    (void)fputs("\nFlags:\n", stream);
    for (unsigned i = 0; i < FLAG_COUNT; i++)
        if ((COMMON_FLAGS | (command ? command->flags : TAKES(VERSION))) & 1U << i)
            print_entry(stream, "--", flags[i].name, flags[i].value_name, flags[i].help);
    if (!command)
        (void)fputs("\ngpupool COMMAND --help lists a command's own flags.\n", stream);
    (void)fputs("\nExit status: 0 done; 1 failed, or only some servers answered; 2 wrong usage;\n"
                "3 no server reached.\n",
                stream);
}

static gpupool_error *add_server(struct invocation *invocation, const char *address)
{
    char *list = NULL;
    if (!address[strspn(address, " ,")])
        return error_new(STATUS_INVALID_ARGUMENT, "the address is empty");
    int length = asprintf(&list, "%s,%s", invocation->servers ? invocation->servers : "", address);
    free(invocation->servers);
    invocation->servers = or_exit(length < 0 ? NULL : list);
    return NULL;
}

static gpupool_error *parse_wait(const char *text, uint64_t *out)
{
    TRY(parse_duration(text, out));
    if (*out < MILLISECOND || *out > MAX_TIMEOUT)
        return error_new(STATUS_INVALID_ARGUMENT, "it must be from 1ms to %s",
                         format_duration(MAX_TIMEOUT).text);
    return NULL;
}

/* Through the environment, which is the only way to reach the clika_rt table's client. */
static gpupool_error *set_timeout(const char *text)
{
    uint64_t timeout;
    TRY(parse_wait(text, &timeout));
    setenv("GPUPOOL_TIMEOUT", text, 1);
    return NULL;
}

static gpupool_error *set_view(struct cli *cli, const char *text)
{
    static const char *const names[] = {[VIEW_CLIKA] = "clika", "extended", "cal"};
    for (cli->view = VIEW_CLIKA; cli->view < COUNT_OF(names); cli->view++)
        if (strcasecmp(text, names[cli->view]) == 0)
            return NULL;
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not clika, extended or cal", text);
}

static gpupool_error *set_heap(struct cli *cli, char *text)
{
    for (char *dash; (dash = strchr(text, '-'));)
        *dash = '_';
    for (cli->heap = GPUPOOL_HEAP_DEVICE; cli->heap <= HEAP_COUNT; cli->heap++)
        if (strcasecmp(text, name_of_heap(cli->heap)) == 0)
            return NULL;
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not %s", text, flags[FLAG_HEAP].help);
}

static gpupool_error *apply_flag(struct cli *cli, struct invocation *invocation, enum flag flag,
                                 char *value)
{
    invocation->given |= 1U << flag;
    switch (flag) {
    case FLAG_SERVER:
        return add_server(invocation, value);
    case FLAG_TIMEOUT:
        return set_timeout(value);
    case FLAG_DEVICE:
        cli->device = text_trim(value);
        return NULL;
    case FLAG_VIEW:
        return set_view(cli, text_trim(value));
    case FLAG_HEAP:
        return set_heap(cli, text_trim(value));
    case FLAG_HTML:
        cli->html_path = value;
        return NULL;
    case FLAG_INTERVAL:
        return parse_wait(value, &cli->interval);
    case FLAG_LEASE:
        if (!parse_u64(value, &cli->lease_id) || cli->lease_id == 0)
            return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not a lease's id", value);
        return NULL;
    default:
        return NULL;
    }
}

static gpupool_error *parse_flags(int argc, char **argv, struct cli *cli,
                                  struct invocation *invocation)
{
    struct option table[FLAG_COUNT + 1] = {{0}};
    for (int i = 0; i < FLAG_COUNT; i++)
        table[i] =
            (struct option){flags[i].name, flags[i].value_name != NULL, NULL, FIRST_FLAG + i};
    for (int found = 0; found >= 0;) {
        TRY(flags_next(argc, argv, table, &found));
        if (found >= 0)
            TRY(error_wrap(apply_flag(cli, invocation, (enum flag)found, optarg), "--%s",
                           flags[found].name));
    }
    cli->json = invocation->given & TAKES(JSON);
    cli->reset_peaks = invocation->given & TAKES(RESET_PEAKS);
    cli->verify = invocation->given & TAKES(VERIFY);
    return NULL;
}

static gpupool_error *parse_command(char **words, struct cli *cli, struct invocation *invocation)
{
    if (*words && strcmp(*words, "help") == 0) {
        invocation->given |= TAKES(HELP);
        words++;
    }
    if (!*words)
        return NULL;
    const struct command *command = NULL;
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(*words, commands[i].name) == 0)
            command = &commands[i];
    if (!(invocation->command = command))
        return error_new(STATUS_INVALID_ARGUMENT, "unknown command \"%s\"", *words);
    if (invocation->given & (TAKES(HELP) | TAKES(VERSION)))
        return NULL;

    for (unsigned i = 0; i < FLAG_COUNT; i++)
        if (invocation->given & ~(COMMON_FLAGS | command->flags) & 1U << i)
            return error_new(STATUS_INVALID_ARGUMENT, "%s does not take --%s", command->name,
                             flags[i].name);
    if (command->operand_name && !(cli->operand = *++words))
        return error_new(STATUS_INVALID_ARGUMENT, "%s needs a %s", command->name,
                         command->operand_name);
    if (*++words)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"", *words);
    return NULL;
}

static gpupool_error *connect_to_servers(struct cli *cli, const struct command *command,
                                         const char *servers)
{
    uint64_t index;
    /* A hung server would freeze the live view for as long as the timeout. */
    if (command->run == run_top)
        setenv("GPUPOOL_TIMEOUT", "1s", 0);
    TRY(gpupool_connect(servers, NULL, &cli->client));
    cli->has_many_servers = gpupool_server_count(cli->client) > 1;
    if (cli->has_many_servers && cli->device && parse_u64(cli->device, &index))
        return error_new(STATUS_INVALID_ARGUMENT, "with several servers, --device takes a UUID");
    return NULL;
}

int main(int argc, char **argv)
{
    static struct cli cli;
    struct invocation invocation = {0};
    enum exit_status status = EXIT_OK;
    (void)setlocale(LC_CTYPE, "");
    (void)setvbuf(stderr, NULL, _IOLBF, 0);

    gpupool_error *error = parse_flags(argc, argv, &cli, &invocation);
    if (!error)
        error = parse_command(argv + optind, &cli, &invocation);
    if (error) {
        /* Reported below. */
    } else if (invocation.given & TAKES(VERSION)) {
        printf("gpupool %s\n", gpupool_version());
    } else if (invocation.given & TAKES(HELP)) {
        print_help(stdout, invocation.command);
    } else if (!invocation.command) {
        print_help(stderr, NULL);
        status = EXIT_USAGE;
    } else if (!(error = connect_to_servers(&cli, invocation.command, invocation.servers))) {
        invocation.command->run(&cli);
        status = output_end(&cli);
    }
    if (error) {
        output_warning(NULL, gpupool_error_message(error));
        (void)fputs("See gpupool --help.\n", stderr);
        status = EXIT_USAGE;
    }
    gpupool_error_free(error);
    gpupool_disconnect(cli.client);
    free(invocation.servers);
    return (int)status;
}
