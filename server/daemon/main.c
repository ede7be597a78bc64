/* gpupoold: reads the command line, does what it asks, and chooses the exit status. */
#include <stdlib.h>

#include "common/service/log.h"
#include "common/text.h"
#include "server/daemon/main_loop.h"
#include "server/daemon/process.h"
#include "server/daemon/shutdown.h"
#include "server/daemon/startup.h"

enum { EXIT_USAGE = 2 };

/* Takes the error. */
static int exit_status_of(gpupool_error *error)
{
    if (!error)
        return EXIT_SUCCESS;
    int status = error_is(error, STATUS_INVALID_ARGUMENT) ? EXIT_USAGE : EXIT_FAILURE;
    error_free(error);
    return status;
}

/* For what goes wrong before there is a log. */
static int complain(gpupool_error *error, const char *advice)
{
    (void)fputs("gpupoold: ", stderr);
    text_print_safely(stderr, error->message);
    (void)fprintf(stderr, "\n%s", advice);
    return exit_status_of(error);
}

static int check_config(const struct config *config)
{
    gpupool_error *error = listeners_check(config);
    if (error)
        return complain(error, "");
    config_print(config, stdout);
    return EXIT_SUCCESS;
}

static int serve(struct daemon *daemon)
{
    gpupool_error *error = daemon_init(daemon);
    if (error)
        return complain(error, "");
    error = daemon_start(daemon);
    if (!error)
        error = main_loop_run(daemon);
    if (error_is(error, STATUS_CANCELLED)) {
        log_info("%s", error->message);
        error_free(error);
        error = NULL;
    }
    if (error)
        log_error("%s", error->message);
    int status = exit_status_of(error);
    daemon_stop(daemon, status);
    return status;
}

int main(int argc, char **argv)
{
    static struct daemon daemon;
    static struct options flags;
    (void)setvbuf(stderr, NULL, _IOLBF, 0);
    gpupool_error *error = options_parse(argc, argv, &flags);
    if (error)
        return complain(error, "See gpupoold --help.\n");
    if (flags.wants_help || flags.generated)
        return manual_print(options_manual(), flags.generated);
    if (flags.wants_version) {
        puts("gpupoold " PROJECT_VERSION);
        return EXIT_SUCCESS;
    }

    if (!flags.wants_check) {
        main_loop_block_signals();
        process_prepare();
    }
    error = reloader_init(&daemon.reloader, &flags);
    if (error)
        return complain(error, "");
    int status;
    if (flags.wants_check)
        status = check_config(daemon.reloader.config);
    else
        status = serve(&daemon);
    reloader_destroy(&daemon.reloader);
    return status;
}
