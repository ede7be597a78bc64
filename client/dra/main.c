/* gpupool-dra, the Dynamic Resource Allocation driver for Kubernetes.
 *
 * It may be killed at any moment, since all that it must remember is in its claims' files. So it
 * has no way of winding down: it exits when it is told to, and when it runs out of memory. */
#include <curl/curl.h>
#include <signal.h>
#include <unistd.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "client/cli/support/or_exit.h"
#include "client/dra/kubelet.h"
#include "client/dra/metrics.h"
#include "client/dra/survey.h"
#include "client/dra/sweep.h"
#include "client/dra/usage.h"
#include "common/service/standard_descriptors.h"

enum { EXIT_USAGE = 2 };

static struct options options;
static struct node node;
static struct kubelet kubelet;

static void *allocate_for_json(size_t size)
{
    return or_exit(malloc(size));
}

static gpupool_error *start(void)
{
    struct slices *slices = NULL;
    struct survey *survey = NULL;
    TRY(kubelet_open(&kubelet, &options));
    TRY(node_open(&node, &options));
    TRY(slices_start(&options, &slices));
    if (options.has_metrics)
        TRY(metrics_start(&options.metrics));
    TRY(survey_start(&node, slices, &survey));
    TRY(kubelet_start(&kubelet, &node, slices, survey));
    TRY(sweep_start(&node));
    return usage_start(&node);
}

static gpupool_error *serve(const sigset_t *stop_signals)
{
    struct timespec period = {(time_t)(options.interval / SECOND),
                              (long)(options.interval % SECOND)};
    TRY(start());
    log_info("gpupool-dra " PROJECT_VERSION " is ready as %s on %s", options.driver_name,
             options.node_name);
    while (sigtimedwait(stop_signals, NULL, &period) < 0)
        TRY(kubelet_tend(&kubelet));
    log_info("stopping; the claims keep their memory");
    return NULL;
}

static _Noreturn void run(void)
{
    sigset_t stop_signals;
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGINT);
    sigaddset(&stop_signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &stop_signals, NULL);
    (void)signal(SIGPIPE, SIG_IGN);
    json_set_alloc_funcs(allocate_for_json, free);
    json_object_seed(0);
    curl_global_init(CURL_GLOBAL_DEFAULT);

    gpupool_error *error = log_start(options.log_format);
    if (!error) {
        error = serve(&stop_signals);
        kubelet_stop(&kubelet);
    }
    int status = error ? EXIT_FAILURE : EXIT_SUCCESS;
    if (error)
        log_error("%s", error->message);
    error_free(error);
#ifdef __SANITIZE_ADDRESS__
    __lsan_do_leak_check();
#endif
    /* Other threads still use the libraries that exit would take apart. */
    _exit(status);
}

int main(int argc, char **argv)
{
    standard_descriptors_fill();
    gpupool_error *error = options_read(argc, argv, &options);
    if (error) {
        log_error("%s; see gpupool-dra --help", error->message);
        error_free(error);
        return EXIT_USAGE;
    }
    if (options.wants_manual)
        return manual_print(&options_manual, options.generated);
    if (!options.wants_version)
        run();
    puts("gpupool-dra " PROJECT_VERSION);
    return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
