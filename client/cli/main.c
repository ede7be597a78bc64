/* gpupool: reads the command line, connects to the servers and runs one command.
 *
 * The commands are in commands/, and what they share is in support/. They reach servers only
 * through the library's public headers. */
#include <locale.h>
#include <signal.h>

#include "client/cli/arguments.h"
#include "client/cli/help.h"
#include "client/cli/support/connect.h"
#include "client/cli/support/interrupt.h"

/* Reports and frees the error. `command` may be NULL. */
static int report_wrong_usage(const struct command *command, gpupool_error *error)
{
    output_warning(NULL, gpupool_error_message(error));
    if (command)
        (void)fprintf(stderr, "See gpupool %s --help.\n", command->name);
    else
        (void)fputs("See gpupool --help.\n", stderr);
    error_free(error);
    return EXIT_USAGE;
}

static int connect_and_run(struct cli *cli, const struct command *command)
{
    cli->output.is_json = cli->options.json;
    if (command->before_connecting)
        command->before_connecting();
    if (!command->needs_no_server) {
        gpupool_error *error = connect_to_servers(cli);
        if (error)
            return report_wrong_usage(command, error);
    }
    return command->run(cli);
}

static int run_command_line(struct cli *cli, int argc, char **argv)
{
    struct invocation invocation;
    gpupool_error *error = arguments_parse(argc, argv, &cli->options, &invocation);
    const struct command *command = invocation.command;
    if (error)
        return report_wrong_usage(command, error);

    if (has_flag(invocation.given_flags, FLAG_VERSION)) {
        printf("gpupool %s\n", gpupool_version());
        return EXIT_OK;
    }
    if (has_flag(invocation.given_flags, FLAG_HELP)) {
        if (command)
            help_print_command(stdout, command);
        else
            help_print_program(stdout);
        return EXIT_OK;
    }
    if (has_flag(invocation.given_flags, FLAG_GENERATE))
        return help_generate(cli->options.generated);
    if (!command) {
        help_print_program(stderr);
        return EXIT_USAGE;
    }
    cli->given_flags = invocation.given_flags;
    return connect_and_run(cli, command);
}

/* It stands in for SIG_IGN, which the job of gpupool run would inherit. */
static void do_nothing(int number)
{
    (void)number;
}

int main(int argc, char **argv)
{
    static struct cli cli;
    (void)setlocale(LC_CTYPE, "");
    /* A write past the limit on a file's size then fails like any other. */
    (void)signal(SIGXFSZ, do_nothing);
    (void)setvbuf(stderr, NULL, _IOLBF, 0);

    int status = run_command_line(&cli, argc, argv);
    /* This releases every lease that the command still has. */
    gpupool_disconnect(cli.client);
    options_free(&cli.options);
    interrupt_end();
    return status;
}
