/* The simulated machine that the fake libcuda and the fake NVML both describe. */
#pragma once

#include "common/base.h"
#include "common/error.h"
#include "common/gpu_models.h"

/* 1 in the copy that is installed for gpupoold --simulate. */
#ifndef IS_SHIPPED
#define IS_SHIPPED 0
#endif

#define EXPORT __attribute__((visibility("default")))

struct fake_gpu {
    struct gpu_model model;
    char name[128];
    uint8_t uuid[16];
    char uuid_text[48];
};

/* ---- machine.c: FAKE_CUDA_DEVICES, FAKE_CUDA_MODE and FAKE_CUDA_LABEL ---- */

EXPORT int machine_gpu_count(void);
EXPORT const struct fake_gpu *machine_gpu(int number);
EXPORT bool machine_has_mode(const char *mode);
/* A mode that a healthy GPU may well have. The mode "awkward" has them all. */
EXPORT bool machine_has_quirk(const char *quirk);
/* Whole GPUs of one model can reach each other's memory. */
EXPORT bool machine_are_peers(int gpu, int other);
EXPORT const char *machine_driver_version(void);

/* A misuse, or a fault in the fake's own settings. Tests fail on any "fake_cuda:" line. */
EXPORT PRINTF_LIKE(1) void machine_report(const char *format, ...);

/* ---- usage.c: FAKE_CUDA_STATE ---- */

/* Fails if less than `margin_bytes` would be left. */
EXPORT bool usage_charge(int gpu, uint64_t bytes, uint64_t margin_bytes);
EXPORT void usage_refund(int gpu, uint64_t bytes);
/* Charges memory that may outlive this process. It gives a token, or -1: an fd whose open file
 * keeps the charge alive. The maker calls usage_disown before it closes the token. */
EXPORT int usage_share(int gpu, uint64_t bytes, uint64_t margin_bytes, int *number);
EXPORT void usage_disown(int number);
EXPORT uint64_t usage_free_bytes(int gpu);
EXPORT bool usage_has_other_process(int gpu);
EXPORT void usage_note_import(int gpu, uint64_t bytes, bool is_added);
/* Each that has a context on the GPU, with its use as NVML gives it. */
EXPORT void usage_visit_processes(int gpu, void (*visit)(int pid, uint64_t bytes, void *context),
                                  void *context);

/* ---- faults.c: FAKE_CUDA_FAULTS ---- */

/* Counts a call, waits if told to, and gives the code that it must fail with, or 0. */
EXPORT int faults_inject(const char *function);
