/* What only NVML can tell. It is optional: without it these answers are unknown. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Counted; each open needs a close. */
void nvml_open(void);
void nvml_close(void);

/* Leaves an empty string where it is unknown. */
void nvml_driver_version(char *out, size_t size);

bool nvml_knows(const char *uuid);

/* Whether the GPU has fallen off the bus or needs a reset. CUDA has no code for that. */
bool nvml_is_lost(const char *uuid);

/* 0 where it is unknown. */
uint64_t nvml_bar1_free_bytes(const char *uuid);

enum { MAX_GPU_PROCESSES = 1024 };

struct gpu_process {
    pid_t pid;
    uint64_t used_bytes;
};

/* Those of this PID namespace that have a context on the GPU. False where that is unknown. */
bool nvml_processes(const char *uuid, struct gpu_process out[MAX_GPU_PROCESSES], size_t *out_count);
