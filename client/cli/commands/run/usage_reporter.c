#include "client/cli/commands/run/usage_reporter.h"

#include <pthread.h>
#include <stdlib.h>

#include "client/cli/commands/run/descendants.h"
#include "client/cli/commands/run/sent_signal.h"
#include "client/cli/support/output.h"
#include "client/cli/support/strings.h"
#include "common/cuda/nvml.h"
#include "common/text.h"
#include "common/threads.h"
#include "common/units.h"

#define INTERVAL SECOND
/* How long the end of the run waits for a thread that is in the driver. */
#define JOIN_TIMEOUT SECOND
/* How long a command may take to start using a GPU before the reporter warns. */
#define START_TIMEOUT (10 * SECOND)

struct measured_lease {
    gpupool_lease *lease;
    char uuid[sizeof((gpupool_device_properties *)0)->uuid];
    /* Until NVML shows one of the job's processes, they may be hidden from it, as in a container
     * that a daemon has started. A report of zero would then be worse than the server's estimate.
     */
    bool has_seen_job;
    bool has_overrun;
};

/* It is static, since a thread that is stuck in the driver outlives usage_reporter_stop. */
static struct {
    /* Set before the thread starts. From then on, only the thread changes the first four. */
    struct measured_lease *leases;
    size_t count;
    uint64_t unseen_warning_at; /* 0 once NVML has shown a descendant, or that warning is given. */
    bool has_warned;
    uint64_t reserve_bytes;
    bool stops_job;

    /* The main thread's. */
    bool has_thread;
    pthread_t thread;

    /* Shared. */
    _Atomic bool has_overrun, is_stopped;
    pthread_mutex_t report_lock; /* The thread holds it while it uses a lease. */
    struct bell stop;            /* Ends the thread's wait. */
    struct bell end;             /* The thread rings it last. */
} reporter = {.report_lock = PTHREAD_MUTEX_INITIALIZER};

static void warn_once(const char *why)
{
    if (reporter.stops_job && !reporter.has_warned)
        output_warning("an overrun may go unnoticed", why);
    reporter.has_warned = true;
}

/* Gives whether there is a figure to report. */
static bool measure(struct measured_lease *measured, uint64_t *out)
{
    struct gpu_process processes[MAX_GPU_PROCESSES];
    size_t count = 0;
    if (!nvml_processes(measured->uuid, processes, &count) || !has_own_proc()) {
        warn_once("NVML or /proc does not show what each process uses");
        return false;
    }
    *out = 0;
    for (size_t i = 0; i < count; i++) {
        if (is_in_own_job(processes[i].pid)) {
            measured->has_seen_job = true;
            *out += processes[i].used_bytes;
        }
        if (reporter.unseen_warning_at && is_descendant(processes[i].pid))
            reporter.unseen_warning_at = 0;
    }
    return measured->has_seen_job;
}

/* The command may only be slow, so this warning does not rule out a later one. */
static void warn_if_job_unseen(void)
{
    if (!reporter.unseen_warning_at || monotonic_ns() < reporter.unseen_warning_at ||
        reporter.has_warned)
        return;
    reporter.unseen_warning_at = 0;
    output_warning("an overrun may go unnoticed",
                   "NVML has shown none of the command's processes on a GPU so far; it never does "
                   "under MPS, or if a daemon starts them, as for docker run");
}

static void say_overrun(const struct measured_lease *measured, uint64_t overrun_bytes)
{
    char *text = text_of("it uses %s more than the %s that lease %" PRIu64 " reserves",
                         format_size(overrun_bytes).text, format_size(reporter.reserve_bytes).text,
                         gpupool_lease_id(measured->lease));
    if (reporter.stops_job)
        output_warning("stopping the command", text);
    else
        output_warning("the command overruns", text);
    free(text);
}

static void report(struct measured_lease *measured, uint64_t measured_bytes)
{
    INVARIANT(holds_mutex(&reporter.report_lock));
    uint64_t overrun_bytes = 0;
    gpupool_error *error =
        gpupool_lease_report_usage(measured->lease, measured_bytes, &overrun_bytes);
    if (error && !error_is(error, STATUS_LEASE_LOST))
        warn_once(gpupool_error_message(error));
    error_free(error);
    if (overrun_bytes && !measured->has_overrun) {
        say_overrun(measured, overrun_bytes);
        measured->has_overrun = true;
        reporter.has_overrun = true;
    }
}

/* Sets the pace of the measurements. Gives false once the reporter is stopped. */
static bool wait_for_next_round(void)
{
    bell_wait(&reporter.stop, monotonic_ns() + INTERVAL);
    return !reporter.is_stopped;
}

static void keep_measuring(void)
{
    /* A short job does not wait for NVML to load. */
    if (!wait_for_next_round())
        return;
    nvml_open();
    do {
        for (size_t i = 0; i < reporter.count; i++) {
            struct measured_lease *measured = &reporter.leases[i];
            uint64_t bytes = 0;
            bool has_figure = measure(measured, &bytes);
            pthread_mutex_lock(&reporter.report_lock);
            if (has_figure && !reporter.is_stopped)
                report(measured, bytes);
            pthread_mutex_unlock(&reporter.report_lock);
        }
        warn_if_job_unseen();
    } while (wait_for_next_round());
    nvml_close();
}

static void *run_thread(void *unused)
{
    (void)unused;
    keep_measuring();
    bell_ring(&reporter.end);
    return NULL;
}

void usage_reporter_add(gpupool_lease *lease, const char *uuid)
{
    INVARIANT(!reporter.has_thread);
    reporter.leases =
        or_exit(reallocarray(reporter.leases, reporter.count + 1, sizeof *reporter.leases));
    struct measured_lease *measured = &reporter.leases[reporter.count++];
    *measured = (struct measured_lease){.lease = lease};
    text_copy(measured->uuid, sizeof measured->uuid, uuid);
}

void usage_reporter_start(uint64_t reserve_bytes, bool stops_job)
{
    /* The thread inherits the mask, and must not take a signal that is meant for the job. */
    INVARIANT(!reporter.has_thread && is_signal_blocked(SIGTERM));
    reporter.reserve_bytes = reserve_bytes;
    reporter.stops_job = stops_job;
    if (reporter.count == 0) {
        warn_once("only the use of a GPU can be measured");
        return;
    }
    if (stops_job)
        reporter.unseen_warning_at = monotonic_ns() + START_TIMEOUT;
    bell_init(&reporter.stop);
    bell_init(&reporter.end);
    reporter.has_thread = pthread_create(&reporter.thread, NULL, run_thread, NULL) == 0;
    if (!reporter.has_thread)
        warn_once("cannot start a thread");
}

bool usage_reporter_has_seen_overrun(void)
{
    return reporter.has_overrun;
}

void usage_reporter_stop(void)
{
    if (!reporter.has_thread)
        return;
    INVARIANT(!reporter.is_stopped);
    reporter.is_stopped = true;
    bell_ring(&reporter.stop);
    /* Waits for a report that is on its way. */
    pthread_mutex_lock(&reporter.report_lock);
    pthread_mutex_unlock(&reporter.report_lock);
    if (bell_wait(&reporter.end, monotonic_ns() + JOIN_TIMEOUT))
        pthread_join(reporter.thread, NULL);
}
