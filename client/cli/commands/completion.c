/* gpupool completion: has each program that is installed here print its completions. */
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/support/command.h"
#include "common/base.h"
#include "common/own_files.h"

static gpupool_error *check_completion(struct options *options)
{
    const char *shell = options->operands.items[0];
    error_free(manual_format_parse(shell, &options->generated));
    if (options->generated < MANUAL_BASH)
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not bash, zsh or fish", shell);
    return NULL;
}

static gpupool_error *generate(char *program, const char *shell)
{
    char *words[] = {program, "--generate", (char *)shell, NULL};
    pid_t child = 0;
    int status = 0, failure = posix_spawn(&child, program, NULL, NULL, words, environ);
    if (failure)
        return error_new(STATUS_INTERNAL, "cannot run %s: %s", program, strerror(failure));
    if (waitpid(child, &status, 0) == child && status != 0)
        return error_new(STATUS_INTERNAL, "%s could not print its completions", program);
    return NULL;
}

static int run_completion(struct cli *cli)
{
    static const char *const programs[] = {"gpupool", "gpupoold", "gpupool-vault", "gpupool-dra"};
    for (size_t i = 0; i < COUNT_OF(programs); i++) {
        char path[PATH_MAX];
        gpupool_error *error = own_file_find(programs[i], path);
        /* Not every installation has the others. */
        if (error && i > 0) {
            error_free(error);
            continue;
        }
        if (!error)
            error = generate(path, cli->options.operands.items[0]);
        if (error) {
            output_warning(NULL, error->message);
            error_free(error);
            return EXIT_FAILED;
        }
    }
    return EXIT_OK;
}

const struct command completion_command = {
    .name = "completion",
    .summary = "print the completions for bash, zsh or fish",
    .details = "Example: source <(gpupool completion bash)\n\nThey cover gpupoold and the other "
               "programs too.",
    .operands = {"SHELL"},
    .takes_no_common_flags = true,
    .completion = MANUAL_SHELLS,
    .check = check_completion,
    .needs_no_server = true,
    .run = run_completion,
};
