/* Checks the CUDA driver as this process has it, which may not be as the daemon has it. */
#pragma once

#include <gpupool/gpupool.h>

#include "client/cli/commands/doctor/findings.h"

enum { MAX_GPUS = 128 };

struct gpu_info {
    char digits[48]; /* Its UUID from the first dash on, which is how a MIG instance's matches. */
    int compute_mode;
};

/* What the driver shows this process. */
struct driver_info {
    char failure[512]; /* Why it cannot be used, if it cannot. */
    bool is_absent;    /* The failure is only that there is no driver or no GPU. */
    int cuda_version;
    char version[96]; /* Empty without NVML. */
    size_t gpu_count;
    struct gpu_info gpus[MAX_GPUS];
};

/* Fills in `driver`, which starts as zeros. Call it while the program has one thread. */
void check_driver(struct findings *findings, struct driver_info *driver);

/* For a GPU of this host. Gives whether this process can try to map its memory. */
bool check_gpu(struct findings *findings, const struct driver_info *driver, gpupool_client *client,
               const gpupool_device_info *device);

enum direction { TO_GPU, FROM_GPU };

/* Copies between `bytes` and a whole mapping, as a program's own CUDA code would. */
gpupool_error *copy_with_driver(const gpupool_pointer_info *mapped, enum direction direction,
                                void *bytes);
