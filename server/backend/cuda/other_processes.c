#include "server/backend/cuda/other_processes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/cuda/nvml.h"
#include "common/text.h"

#define OTHER_PROCESSES_INTERVAL (2 * SECOND)

static int compare_processes(const void *first, const void *second)
{
    const struct gpu_process *a = first, *b = second;
    return compare_u64(b->used_bytes, a->used_bytes);
}

/* Not the command line, which can hold secrets. */
static struct other_process other_process_of(struct gpu_process process)
{
    struct other_process other_process = {.pid = (uint32_t)process.pid,
                                          .used_bytes = process.used_bytes};
    char path[32], name[16];
    (void)snprintf(path, sizeof path, "/proc/%d/comm", process.pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return other_process;
    if (fgets(name, sizeof name, file))
        text_copy(other_process.name, sizeof other_process.name,
                  text_escaped(text_trim(name)).text);
    (void)fclose(file);
    return other_process;
}

void gpu_find_other_processes(struct gpu *gpu)
{
    if (monotonic_ns() - gpu->other_processes_found_at < OTHER_PROCESSES_INTERVAL)
        return;
    struct gpu_process processes[MAX_GPU_PROCESSES];
    struct other_processes *out = &gpu->other_processes;
    size_t count = 0;
    out->count = 0;
    gpu->other_processes_found_at = monotonic_ns();
    if (!nvml_processes(gpu->backend.properties.uuid, processes, &count))
        return;
    qsort(processes, count, sizeof *processes, compare_processes);
    for (size_t i = 0; i < count && out->count < MAX_OTHER_PROCESSES; i++)
        if (processes[i].pid != getpid())
            out->items[out->count++] = other_process_of(processes[i]);
}
