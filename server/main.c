/* gpupoold: starts the parts in order, runs the timers and signals, and stops them in reverse. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "common/text.h"
#include "common/units.h"
#include "server/listeners.h"
#include "server/log.h"
#include "server/service/http.h"

enum { EXIT_USAGE = 2, TICK_MS = 100, TICKS_PER_SWEEP = 10 };
#define STALL_LIMIT (30 * SECOND)
#define STOP_GRACE SECOND
#define STOP_LIMIT_SECONDS 8

struct daemon {
    struct options options;
    struct service service;
    struct rpc_server *server;
    struct listeners listeners;
    struct http *http;
    uint64_t tick_count;
};

static gpupool_error *open_backends(const struct daemon *daemon, struct backend *out[MAX_DEVICES],
                                    size_t *out_count)
{
    const struct options *options = &daemon->options;
    if (options->backend != BACKEND_HOST) {
        gpupool_error *error = cuda_backends_open(out, out_count);
        if (!error)
            log_info("using the cuda backend");
        if (options->backend == BACKEND_CUDA || !error_is(error, STATUS_NOT_FOUND))
            return error;
        log_info("using the host backend, since there is no GPU (%s)", error->message);
        error_free(error);
    } else {
        log_info("using the host backend, as asked");
    }
    TRY(host_backend_open(options->host_memory_bytes, daemon->listeners.items[0].address.text,
                          out));
    *out_count = 1;
    return NULL;
}

static gpupool_error *report_device(struct device *device)
{
    const struct properties *properties = &device->backend->properties;
    struct counters counters;
    gpupool_error *error = NULL;
    struct books *books = device_lock(device);
    books_read_counters(books, &counters);
    if (books->failure[0] && properties->kind == DEVICE_KIND_CPU)
        error = error_new(STATUS_DEVICE_FAILED, "%s", books->failure);
    else if (books->failure[0])
        log_error("device %u (%s) is unavailable: %s", device->config.index, properties->name,
                  books->failure);
    else
        log_info("device %u: %s, %s, %s of %s available", device->config.index, properties->name,
                 properties->uuid, format_size(counters.available_bytes).text,
                 format_size(counters.device_total_bytes).text);
    device_unlock(device);
    return error;
}

static gpupool_error *open_devices(struct daemon *daemon)
{
    struct service *service = &daemon->service;
    struct backend *backends[MAX_DEVICES];
    size_t count = 0;
    gpupool_error *error = open_backends(daemon, backends, &count);
    for (size_t i = 0; i < count; i++) {
        struct device_config config = {
            .index = (uint32_t)i,
            .count = (uint32_t)count,
            .headroom_bytes = backends[i]->properties.kind == DEVICE_KIND_CPU
                                  ? 0
                                  : daemon->options.headroom_bytes,
            .idle_trim = daemon->options.idle_trim,
        };
        memcpy(config.heap_bytes, daemon->options.heap_bytes, sizeof config.heap_bytes);
        if (error)
            backends[i]->ops->close(backends[i]);
        else if (!(error = device_open(backends[i], &config, &service->devices[i])))
            error = report_device(service->devices[service->device_count++]);
    }
    return error;
}

/* The addresses are claimed first, so that a second daemon never touches the GPUs. */
static gpupool_error *start(struct daemon *daemon)
{
    struct rpc_server_config config = service_rpc_config(&daemon->service);
    TRY(rpc_server_new(&config, &daemon->server));
    TRY(listeners_open(&daemon->listeners, &daemon->options, daemon->server));
    TRY(open_devices(daemon));
    for (size_t i = 0; i < daemon->listeners.count; i++)
        if (address_is_unix(&daemon->listeners.items[i].address))
            TRY(service_listen_beside(&daemon->service, &daemon->listeners.items[i].address,
                                      daemon->options.socket_group));
    if (daemon->options.metrics.text[0]) {
        TRY(http_start(&daemon->service, &daemon->options.metrics, &daemon->http));
        log_info("serving metrics at http://%s/metrics", daemon->options.metrics.text);
    }
    TRY(rpc_server_start(daemon->server));
    for (size_t i = 0; i < daemon->listeners.count; i++)
        log_info("listening on %s", daemon->listeners.items[i].address.text);
    log_info("gpupoold " PROJECT_VERSION " is ready");
    sd_notify(0, "READY=1");
    return NULL;
}

static void on_tick(uv_timer_t *timer)
{
    struct daemon *daemon = timer->data;
    service_tick(&daemon->service);
    if (++daemon->tick_count % TICKS_PER_SWEEP == 0)
        rpc_server_cancel_stalled(daemon->server, STALL_LIMIT);
}

static void on_stop_signal(uv_signal_t *watcher, int number)
{
    log_info("stopping on %s", number == SIGTERM ? "SIGTERM" : "SIGINT");
    sd_notify(0, "STOPPING=1");
    uv_stop(watcher->loop);
}

static void close_handle(uv_handle_t *handle, void *unused)
{
    (void)unused;
    uv_close(handle, NULL);
}

static void mask_stop_signals(int how)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(how, &signals, NULL);
}

static gpupool_error *run_until_stopped(struct daemon *daemon)
{
    uv_loop_t loop;
    uv_timer_t timer = {.data = daemon};
    uv_signal_t term, interrupt;
    int result = uv_loop_init(&loop);
    if (result != 0)
        return error_new(STATUS_INTERNAL, "cannot start the event loop: %s", uv_strerror(result));
    uv_timer_init(&loop, &timer);
    uv_timer_start(&timer, on_tick, TICK_MS, TICK_MS);
    uv_signal_init(&loop, &term);
    uv_signal_start(&term, on_stop_signal, SIGTERM);
    uv_signal_init(&loop, &interrupt);
    uv_signal_start(&interrupt, on_stop_signal, SIGINT);

    mask_stop_signals(SIG_UNBLOCK);
    uv_run(&loop, UV_RUN_DEFAULT);
    mask_stop_signals(SIG_BLOCK);

    uv_walk(&loop, close_handle, NULL);
    uv_run(&loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop);
    return NULL;
}

static void on_stop_overdue(int number)
{
    static const char text[] = "the driver does not answer; exiting without it\n";
    (void)number;
    (void)!write(STDERR_FILENO, text, sizeof text - 1);
    _exit(EXIT_SUCCESS);
}

static void stop(struct daemon *daemon)
{
    /* Any driver call can hang, and the process's end frees the memory as well. */
    (void)signal(SIGALRM, on_stop_overdue);
    alarm(STOP_LIMIT_SECONDS);
    service_begin_stop(&daemon->service);
    if (daemon->server && !rpc_server_stop(daemon->server, STOP_GRACE)) {
        log_warning("a call is stuck on a stopped client or on the driver; exiting without it");
        listeners_close(&daemon->listeners);
        _exit(EXIT_SUCCESS);
    }
    http_stop(daemon->http);
    service_destroy(&daemon->service);
    rpc_server_free(daemon->server);
    listeners_close(&daemon->listeners);
    alarm(0);
}

static void prepare_process(void)
{
    /* Blocked before any thread starts, so that the main thread alone takes them. */
    mask_stop_signals(SIG_BLOCK);
    (void)signal(SIGPIPE, SIG_IGN);
    /* The daemon runs no kernels, so the driver need not load its compilers. */
    setenv("CUDA_FORCE_PRELOAD_LIBRARIES", "0", 0);
    /* Each client has up to three connections. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
}

int main(int argc, char **argv)
{
    static struct daemon daemon;
    (void)setvbuf(stderr, NULL, _IOLBF, 0);
    gpupool_error *error = options_parse(argc, argv, &daemon.options);
    if (error) {
        (void)fputs("gpupoold: ", stderr);
        text_print_safely(stderr, error->message);
        (void)fputs("\nSee gpupoold --help.\n", stderr);
        error_free(error);
        return EXIT_USAGE;
    }
    if (daemon.options.wants_help || daemon.options.wants_version) {
        if (daemon.options.wants_help)
            options_print_help(stdout);
        else
            puts("gpupoold " PROJECT_VERSION);
        return EXIT_SUCCESS;
    }

    prepare_process();
    service_init(&daemon.service, NULL);
    error = start(&daemon);
    if (!error)
        error = run_until_stopped(&daemon);
    if (error)
        log_error("%s", error->message);
    stop(&daemon);
    int status = !error                                     ? EXIT_SUCCESS
                 : error_is(error, STATUS_INVALID_ARGUMENT) ? EXIT_USAGE
                                                            : EXIT_FAILURE;
    error_free(error);
    return status;
}
