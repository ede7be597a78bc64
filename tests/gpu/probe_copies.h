/* The probe's question about gpupool itself: its copies beside a plain pinned cuMemcpy. The library
 * is opened only here, so that the other questions have the driver to themselves. */
#pragma once

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <sys/prctl.h>

#include "client/include/gpupool/gpupool.h"
#include "tests/gpu/probe.h"

#define LIBRARY_SYMBOLS(X) \
    X(gpupool_error_message) \
    X(gpupool_connect) \
    X(gpupool_disconnect) \
    X(gpupool_lease_acquire) \
    X(gpupool_alloc) \
    X(gpupool_write) \
    X(gpupool_read)

static struct {
    LIBRARY_SYMBOLS(SYMBOL_SLOT)
} library;

#define COPIED_BYTES (64 * MIB)
enum { COPY_ROUNDS = 5 };

static void served(gpupool_error *error)
{
    if (error)
        must(error_new(STATUS_INTERNAL, "%s", library.gpupool_error_message(error)));
}

/* The result lasts until the next call. */
static char *path_in_build(const char *name)
{
    static char path[PATH_MAX];
    char own[PATH_MAX] = "";
    require(readlink("/proc/self/exe", own, sizeof own - 1) > 0, "finding the probe");
    (void)snprintf(path, sizeof path, "%s/../%s", dirname(own), name);
    return path;
}

static void open_library(void)
{
    void *handle = library_open(path_in_build("lib/libgpupool.so.0"));
    require(handle, "opening libgpupool");
#define FIND_IN_LIBRARY(name) require(library_find(handle, #name, &library.name), #name);
    LIBRARY_SYMBOLS(FIND_IN_LIBRARY)
}

struct own_daemon {
    pid_t pid;
    FILE *log;
    char address[32];
};

/* On a loopback port. It ends with the probe, however that ends. */
static struct own_daemon start_daemon(void)
{
    int ends[2];
    char *program = path_in_build("bin/gpupoold"), line[1024];
    require(pipe2(ends, O_CLOEXEC) == 0, "pipe");
    struct own_daemon daemon = {.pid = fork()};
    if (daemon.pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDERR_FILENO);
        execl(program, program, "--backend", "cuda", "--listen", "127.0.0.1:0", NULL);
        _Exit(1);
    }
    close(ends[1]);
    require(daemon.pid > 0 && (daemon.log = fdopen(ends[0], "r")), "fork");
    do {
        require(fgets(line, sizeof line, daemon.log), "starting gpupoold");
        const char *address = strstr(line, "127.0.0.1:");
        if (address)
            (void)sscanf(address, "%31[0-9.:]", daemon.address);
    } while (!strstr(line, "is ready"));
    return daemon;
}

static void stop_daemon(struct own_daemon daemon)
{
    int status = 0;
    kill(daemon.pid, SIGTERM);
    require(waitpid(daemon.pid, &status, 0) == daemon.pid && status == 0, "stopping gpupoold");
    (void)fclose(daemon.log);
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The first round warms up. */
static double median_gb_per_second(double us[1 + COPY_ROUNDS])
{
    qsort(us + 1, COPY_ROUNDS, sizeof *us, compare_doubles);
    return (double)COPIED_BYTES / 1000 / us[1 + COPY_ROUNDS / 2];
}

static void print_beside(const char *way, double *our_us, double *plain_us)
{
    double ours = median_gb_per_second(our_us), plain = median_gb_per_second(plain_us);
    printf("%s %s: gpupool over loopback TCP %.3f GB/s, pinned cuMemcpy %.3f GB/s, ratio %.3f\n",
           way, format_size(COPIED_BYTES).text, ours, plain, ours / plain);
}

static void compare_copies(gpupool_client *client, void *remote)
{
    enum { WRITE, UPLOAD, READ, DOWNLOAD, KINDS };
    double us[KINDS][1 + COPY_ROUNDS];
    uint8_t *memory = pinned(2 * COPIED_BYTES, 0), *returned = memory + COPIED_BYTES;
    bring_up(base, COPIED_BYTES);
    for (int round = 0; round <= COPY_ROUNDS; round++) {
        memset(memory, round + 1, COPIED_BYTES);
        uint64_t since = monotonic_ns();
        served(library.gpupool_write(client, remote, memory, COPIED_BYTES));
        us[WRITE][round] = lap_us(&since);
        MUST(cuMemcpyHtoDAsync_v2, base, memory, COPIED_BYTES, stream);
        MUST(cuStreamSynchronize, stream);
        us[UPLOAD][round] = lap_us(&since);
        served(library.gpupool_read(client, returned, remote, COPIED_BYTES));
        us[READ][round] = lap_us(&since);
        MUST(cuMemcpyDtoHAsync_v2, memory, base, COPIED_BYTES, stream);
        MUST(cuStreamSynchronize, stream);
        us[DOWNLOAD][round] = lap_us(&since);
        require(memcmp(memory, returned, COPIED_BYTES) == 0, "reading back what was written");
    }
    print_beside("write", us[WRITE], us[UPLOAD]);
    print_beside("read", us[READ], us[DOWNLOAD]);
}

static void gpupool_beside_a_pinned_copy(void)
{
    gpupool_client *client = NULL;
    gpupool_lease *lease = NULL;
    void *remote = NULL;
    struct own_daemon daemon = start_daemon();
    open_library();
    served(library.gpupool_connect(daemon.address, NULL, &client));
    served(library.gpupool_lease_acquire(client, 0, NULL, &lease));
    served(library.gpupool_alloc(lease, COPIED_BYTES, NULL, &remote));
    compare_copies(client, remote);
    library.gpupool_disconnect(client);
    stop_daemon(daemon);
}
