/* gpupool: connects and runs a command. */
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/arguments.h"
#include "client/cli/interrupt.h"
#include "common/text.h"

/* Such an entry stands for one server now and for several later. */
static bool has_dns_entry(const char *servers)
{
    char *copy = or_exit(strdup(servers ? servers : "")), *rest = copy, *item;
    while ((item = text_next_item(&rest)) && strncasecmp(item, "dns:", 4) != 0)
        continue;
    bool has_one = item;
    free(copy);
    return has_one;
}

static gpupool_error *connect_to_servers(struct cli *cli, const struct command *command)
{
    gpupool_options options = {.struct_size = sizeof options,
                               .timeout_ms = cli->timeout / MILLISECOND};
    uint64_t index;
    if (command->needs_no_server)
        return NULL;
    /* A hung server would freeze the live view for as long as the timeout. */
    if (command->run == run_top)
        setenv("GPUPOOL_TIMEOUT", "1s", 0);
    TRY(gpupool_connect(cli->servers, &options, &cli->client));
    cli->has_many_servers = gpupool_server_count(cli->client) > 1 ||
                            has_dns_entry(cli->servers ? cli->servers : getenv("GPUPOOL_SERVERS"));
    if (cli->has_many_servers && cli->device && parse_u64(cli->device, &index))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "with several servers or a dns: entry, --device takes a UUID");
    return NULL;
}

/* Unlike SIG_IGN, a command that is run does not inherit it. */
static void do_nothing(int number)
{
    (void)number;
}

int main(int argc, char **argv)
{
    static struct cli cli;
    struct invocation invocation = {0};
    int status = EXIT_OK;
    (void)setlocale(LC_CTYPE, "");
    /* A write past the limit on a file's size then fails like any other. */
    (void)signal(SIGXFSZ, do_nothing);
    (void)setvbuf(stderr, NULL, _IOLBF, 0);

    gpupool_error *error = arguments_parse(argc, argv, &cli, &invocation);
    const struct command *command = invocation.command;
    if (error) {
        /* Reported below. */
    } else if (invocation.given & TAKES(VERSION)) {
        printf("gpupool %s\n", gpupool_version());
    } else if (invocation.given & TAKES(HELP)) {
        command_print_help(stdout, command);
    } else if (!command) {
        command_print_help(stderr, NULL);
        status = EXIT_USAGE;
    } else if (!(error = connect_to_servers(&cli, command))) {
        command->run(&cli);
        status = output_end(&cli);
    }
    if (error) {
        output_warning(NULL, gpupool_error_message(error));
        (void)fprintf(stderr, "See gpupool %s%s--help.\n", command ? command->name : "",
                      command ? " " : "");
        status = EXIT_USAGE;
    }
    gpupool_error_free(error);
    gpupool_disconnect(cli.client);
    arguments_free(&cli);
    interrupt_end();
    return status;
}
