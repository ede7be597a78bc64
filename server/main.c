/* gpupoold: starts the parts in order, runs the timers and signals, and stops them in reverse. */
#include <errno.h>
#include <malloc.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "common/text.h"
#include "common/units.h"
#include "server/listeners.h"
#include "server/log.h"
#include "server/reload.h"
#include "server/service/http.h"

enum { EXIT_USAGE = 2, TICK_MS = 100, TICKS_PER_LOOK = 2, TICKS_PER_SWEEP = 10 };
enum { MALLOC_FROM_HEAP_BYTES = 2 * PIECE_BYTES, MALLOC_KEPT_BYTES = 16 * MIB };
#define STALL_LIMIT (30 * SECOND)
#define STOP_GRACE SECOND
#define STOP_LIMIT_SECONDS 8

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

struct daemon {
    struct options options; /* As it started with them. */
    struct reloader reloader;
    struct access *access;
    struct service service;
    struct rpc_server *server;
    struct listeners listeners;
    struct http *http;
    uint64_t tick_count;
    uint64_t drain_deadline; /* 0 until it drains. */
};

static gpupool_error *open_backends(const struct daemon *daemon, struct backend *out[MAX_DEVICES],
                                    size_t *out_count)
{
    const struct options *options = &daemon->options;
    if (options->backend != BACKEND_HOST) {
        gpupool_error *error = cuda_backends_open(out, out_count);
        if (!error)
            log_info("using the cuda backend");
        if (!error || options->backend == BACKEND_CUDA || !error_is(error, STATUS_NOT_FOUND))
            return error;
        log_info("using the host backend, since there is no GPU (%s)", error->message);
        error_free(error);
    } else {
        log_info("using the host backend, as asked");
    }
    char identity[sizeof options->node_name + ADDRESS_BYTES];
    (void)snprintf(identity, sizeof identity, "%s\n%s", options->node_name,
                   daemon->listeners.items[0].address.text);
    TRY(host_backend_open(options->host_memory_bytes, identity, out));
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

static void log_transport_error(const char *message)
{
    /* An abort follows, which an event would not outlive. */
    if (strncasecmp(message, "assertion failed", strlen("assertion failed")) == 0)
        log_error("gRPC: %s", message);
    else
        log_event("transport_error", &(struct log_field){"message", message, 0}, 1);
}

/* The addresses are claimed first, so that a second daemon never touches the GPUs. */
static gpupool_error *start(struct daemon *daemon)
{
    TRY(log_start(daemon->options.log_format));
    rpc_divert_log(log_transport_error);
    struct rpc_server_config config = service_rpc_config(&daemon->service);
    TRY(access_guard(daemon->access, &config));
    TRY(rpc_server_new(&config, &daemon->server));
    TRY(reloader_start(&daemon->reloader, daemon->access, daemon->server));
    TRY(listeners_open(&daemon->listeners, daemon->reloader.config, daemon->server));
    TRY(open_devices(daemon));
    for (size_t i = 0; i < daemon->listeners.count; i++)
        if (address_is_unix(&daemon->listeners.items[i].address))
            TRY(service_listen_beside(&daemon->service, &daemon->listeners.items[i].address,
                                      daemon->options.socket_group));
    struct address metrics = daemon->options.metrics;
    if (metrics.text[0]) {
        TRY(http_start(&daemon->service, &metrics, &daemon->http));
        log_info("serving metrics at http://%s/metrics", metrics.text);
    }
    TRY(rpc_server_start(daemon->server));
    for (size_t i = 0; i < daemon->listeners.count; i++) {
        const struct address *address = &daemon->listeners.items[i].address;
        log_info("listening on %s%s", address->text,
                 daemon->options.tls_cert[0] && !address_is_unix(address) ? " with TLS" : "");
    }
    log_info("gpupoold " PROJECT_VERSION " is ready");
    sd_notify(0, "READY=1");
    return NULL;
}

static void stop_if_drained(struct daemon *daemon, uv_loop_t *loop)
{
    bool holds_anything = service_holds_anything(&daemon->service);
    if (holds_anything && monotonic_ns() < daemon->drain_deadline)
        return;
    log_info("stopping, since %s",
             holds_anything ? "the time to drain is up" : "nothing is held any more");
    uv_stop(loop);
}

static void on_tick(uv_timer_t *timer)
{
    struct daemon *daemon = timer->data;
    service_tick(&daemon->service);
    if (++daemon->tick_count % TICKS_PER_SWEEP == 0)
        rpc_server_tend(daemon->server, STALL_LIMIT);
    if (daemon->tick_count % TICKS_PER_LOOK == 0)
        reloader_look(&daemon->reloader);
    if (daemon->drain_deadline)
        stop_if_drained(daemon, timer->loop);
}

static void begin_drain(struct daemon *daemon, uint64_t timeout)
{
    service_begin_drain(&daemon->service);
    daemon->drain_deadline = add_ceiling(monotonic_ns(), timeout);
    log_info("draining on SIGTERM, for up to %s", format_duration(timeout).text);
    /* Or systemd would kill it after its own timeout. */
    sd_notifyf(0, "EXTEND_TIMEOUT_USEC=%" PRIu64,
               add_ceiling(timeout, 2 * SECOND * STOP_LIMIT_SECONDS) / 1000);
}

static void on_signal(uv_signal_t *watcher, int number)
{
    struct daemon *daemon = watcher->data;
    if (number == SIGHUP) {
        reloader_reload(&daemon->reloader);
        return;
    }
    sd_notify(0, "STOPPING=1");
    uint64_t drain_timeout = daemon->reloader.config->options.drain_timeout;
    if (number == SIGTERM && drain_timeout && !daemon->drain_deadline) {
        begin_drain(daemon, drain_timeout);
        return;
    }
    log_info("stopping on %s", number == SIGTERM ? "SIGTERM" : "SIGINT");
    uv_stop(watcher->loop);
}

static void close_handle(uv_handle_t *handle, void *unused)
{
    (void)unused;
    uv_close(handle, NULL);
}

static void mask_signals(int how)
{
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(handled_signals); i++)
        sigaddset(&signals, handled_signals[i]);
    pthread_sigmask(how, &signals, NULL);
}

static gpupool_error *run_until_stopped(struct daemon *daemon)
{
    uv_loop_t loop;
    uv_timer_t timer = {.data = daemon};
    uv_signal_t watchers[COUNT_OF(handled_signals)];
    int result = uv_loop_init(&loop);
    if (result != 0)
        return error_new(STATUS_INTERNAL, "cannot start the event loop: %s", uv_strerror(result));
    uv_timer_init(&loop, &timer);
    uv_timer_start(&timer, on_tick, TICK_MS, TICK_MS);
    for (size_t i = 0; i < COUNT_OF(watchers); i++) {
        uv_signal_init(&loop, &watchers[i]);
        watchers[i].data = daemon;
        uv_signal_start(&watchers[i], on_signal, handled_signals[i]);
    }

    mask_signals(SIG_UNBLOCK);
    uv_run(&loop, UV_RUN_DEFAULT);
    mask_signals(SIG_BLOCK);

    uv_walk(&loop, close_handle, NULL);
    uv_run(&loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop);
    return NULL;
}

/* Any driver call can hang, and the process's end frees the memory as well. */
static void exit_if_overdue(void *stopped)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += STOP_LIMIT_SECONDS;
    while (sem_timedwait(stopped, &deadline) != 0) {
        if (errno == ETIMEDOUT) {
            log_warning("the driver does not answer; exiting without it");
            _exit(EXIT_SUCCESS);
        }
    }
}

static void stop_parts(struct daemon *daemon)
{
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
}

static void stop(struct daemon *daemon)
{
    sem_t stopped;
    uv_thread_t watchdog;
    sem_init(&stopped, 0, 0);
    bool is_watched = uv_thread_create(&watchdog, exit_if_overdue, &stopped) == 0;
    stop_parts(daemon);
    sem_post(&stopped);
    if (is_watched)
        uv_thread_join(&watchdog);
    sem_destroy(&stopped);
}

static void prepare_process(void)
{
    /* Blocked before any thread starts, so that the main thread alone takes them. */
    mask_signals(SIG_BLOCK);
    (void)signal(SIGPIPE, SIG_IGN);
    /* The daemon runs no kernels, so the driver need not load its compilers. */
    setenv("CUDA_FORCE_PRELOAD_LIBRARIES", "0", 0);
    /* Copies allocate and free megabytes at a time, which malloc would keep giving back. */
    mallopt(M_MMAP_THRESHOLD, MALLOC_FROM_HEAP_BYTES);
    mallopt(M_TRIM_THRESHOLD, MALLOC_KEPT_BYTES);
    /* Each client has up to three connections. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
}

/* Takes the error. */
static int exit_status(gpupool_error *error)
{
    int status = !error                                     ? EXIT_SUCCESS
                 : error_is(error, STATUS_INVALID_ARGUMENT) ? EXIT_USAGE
                                                            : EXIT_FAILURE;
    error_free(error);
    return status;
}

/* For what goes wrong before there is a log. */
static int complain(gpupool_error *error, const char *advice)
{
    (void)fputs("gpupoold: ", stderr);
    text_print_safely(stderr, error->message);
    (void)fprintf(stderr, "\n%s", advice);
    return exit_status(error);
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
    daemon->options = daemon->reloader.config->options;
    gpupool_error *error = access_new(daemon->options.tls_client_ca[0], &daemon->access);
    if (error)
        return complain(error, "");
    service_init(&daemon->service, daemon->access);
    text_copy(daemon->service.node_name, sizeof daemon->service.node_name,
              daemon->options.node_name);
    error = start(daemon);
    if (!error)
        error = run_until_stopped(daemon);
    if (error)
        log_error("%s", error->message);
    stop(daemon);
    access_free(daemon->access);
    log_stop();
    return exit_status(error);
}

int main(int argc, char **argv)
{
    static struct daemon daemon;
    static struct options flags;
    (void)setvbuf(stderr, NULL, _IOLBF, 0);
    gpupool_error *error = options_parse(argc, argv, &flags);
    if (error)
        return complain(error, "See gpupoold --help.\n");
    if (flags.wants_help || flags.wants_version) {
        if (flags.wants_help)
            options_print_help(stdout);
        else
            puts("gpupoold " PROJECT_VERSION);
        return EXIT_SUCCESS;
    }

    if (!flags.wants_check)
        prepare_process();
    if ((error = reloader_init(&daemon.reloader, &flags)))
        return complain(error, "");
    int status = flags.wants_check ? check_config(daemon.reloader.config) : serve(&daemon);
    reloader_destroy(&daemon.reloader);
    return status;
}
