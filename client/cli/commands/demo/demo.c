/* gpupool demo: becomes the script demo.sh, which is installed with the program. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/support/command.h"
#include "client/cli/support/strings.h"
#include "common/own_files.h"

/* It returns only if it fails. */
static gpupool_error *become_script(const struct options *options)
{
    char programs[PATH_MAX], script[PATH_MAX];
    TRY(own_file_find(".", programs));
    TRY(own_file_find("../share/gpupool/demo.sh", script));
    execlp("bash", "bash", script, programs, text_or(options->simulate, ""),
           options->keep ? "keep" : "", NULL);
    return error_new(STATUS_NOT_FOUND, "the demo needs bash: %s", strerror(errno));
}

static int run_demo(struct cli *cli)
{
    gpupool_error *error = become_script(&cli->options);
    output_warning(NULL, error->message);
    error_free(error);
    return EXIT_FAILED;
}

const struct command demo_command = {
    .name = "demo",
    .summary = "start a daemon of its own, and show it at work",
    .details = "Example: gpupool demo --simulate h100,h100,t4 --keep",
    .flags = TAKES(SIMULATE) | TAKES(KEEP),
    .takes_no_common_flags = true,
    .needs_no_server = true,
    .run = run_demo,
};
