/* FAKE_CUDA_FAULTS is a comma-separated list of FUNCTION:WHEN:WHAT.
 *
 *   FUNCTION  an exported name, * for every CUDA call, write-combined for that allocation, or
 *             new-context for a retain that has to make one
 *   WHEN      N for the Nth call, N+ from it on, or @PATH for as long as that file exists
 *   WHAT      an error code, a duration to wait, or "hold" to wait until the file is gone; a held
 *             call makes the file PATH.held, so that a test can wait for it */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/text.h"
#include "common/units.h"
#include "tests/fake_cuda/machine.h"

static struct fault {
    const char *function, *path;
    uint64_t first, last, code, delay;
    bool holds;
    _Atomic uint64_t calls;
} faults[16];
static size_t fault_count;

static bool parse_fault(char *item, struct fault *out)
{
    out->function = strsep(&item, ":");
    char *when = strsep(&item, ":");
    if (!item || !*when)
        return false;
    if (*when == '@') {
        out->path = when + 1;
    } else {
        char *plus = strchr(when, '+');
        if (plus)
            *plus = '\0';
        if (!parse_u64(when, &out->first))
            return false;
        out->last = plus ? UINT64_MAX : out->first;
    }
    out->holds = out->path && strcmp(item, "hold") == 0;
    if (out->holds || parse_u64(item, &out->code))
        return true;
    gpupool_error *error = parse_duration(item, &out->delay);
    bool is_duration = !error;
    error_free(error);
    return is_duration;
}

static void parse_faults(void)
{
    static char text[4096];
    const char *wanted = text_from_environment("FAKE_CUDA_FAULTS");
    char *list = text;
    text_copy(text, sizeof text, wanted ? wanted : "");
    for (char *item = text_next_item(&list); item; item = text_next_item(&list)) {
        if (fault_count == COUNT_OF(faults) || !parse_fault(item, &faults[fault_count++])) {
            machine_report("FAKE_CUDA_FAULTS is not a list of FUNCTION:WHEN:WHAT");
            _Exit(2);
        }
    }
}

static void hold(const char *path)
{
    char marker[4200];
    (void)snprintf(marker, sizeof marker, "%s.held", path);
    close(open(marker, O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    while (access(path, F_OK) == 0)
        usleep(1000);
}

static bool applies_to(const struct fault *fault, const char *function)
{
    if (strcmp(fault->function, "*") == 0)
        return function[0] == 'c';
    return strcmp(fault->function, function) == 0;
}

static bool is_due(const struct fault *fault, uint64_t call)
{
    if (fault->path)
        return access(fault->path, F_OK) == 0;
    return fault->first <= call && call <= fault->last;
}

int faults_inject(const char *function)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, parse_faults);
    for (struct fault *fault = faults; fault < faults + fault_count; fault++) {
        if (!applies_to(fault, function))
            continue;
        uint64_t call = ++fault->calls;
        if (!is_due(fault, call))
            continue;
        if (fault->path && fault->holds)
            hold(fault->path);
        if (fault->delay)
            usleep((useconds_t)(fault->delay / 1000));
        if (fault->code)
            return (int)fault->code;
    }
    return 0;
}
