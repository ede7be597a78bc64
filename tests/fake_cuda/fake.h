/* The fake libcuda.so.1. Where hardware is undefined it takes the harshest reading, and reports a
 * violation even if the caller ignores the code. Its functions are defined against the real
 * header, so the compiler checks each prototype. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "tests/fake_cuda/machine.h"

/* A device's primary context. */
struct CUctx_st {
    int gpu; /* Its number in the machine, which is not its ordinal. */
    int retain_count;
};

/* ---- driver.c ---- */

enum needs { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT };

struct entry {
    CUresult refusal;
};

/* Takes the driver's one lock, until the function returns. */
struct entry fake_enter(const char *function, enum needs needs);
void fake_leave(struct entry *entry);
#define ENTER(needs) \
    __attribute__((cleanup(fake_leave))) struct entry entry = fake_enter(__func__, needs); \
    if (entry.refusal) \
    return entry.refusal

PRINTF_LIKE(2) CUresult violation(CUresult code, const char *format, ...);
#define REQUIRE(holds, ...) \
    if (!(holds)) \
    return violation(CUDA_ERROR_INVALID_VALUE, __VA_ARGS__)

/* From now on every call on every device fails with this code. */
CUresult become_sticky(CUresult code);

struct CUctx_st *current_context(void);
struct CUctx_st *context_of(int ordinal); /* NULL if there is no such device. */
NEVER_NULL void *must_allocate(size_t size);

/* ---- contents.c: bytes, of which only those that were copied in cost RAM ---- */

struct contents;
struct contents *contents_new(uint64_t size, uint8_t value);
void contents_free(struct contents *contents);
void contents_write(struct contents *contents, uint64_t offset, const void *source, uint64_t size);
void contents_read(const struct contents *contents, uint64_t offset, void *target, uint64_t size);
void contents_fill(struct contents *contents, uint64_t offset, uint8_t value, uint64_t size);

/* ---- memory.c ---- */

/* The mapped memory at an address, as far as it runs on. */
struct device_run {
    struct contents *contents;
    uint64_t offset, size;
};

/* False unless the address is mapped with access for the GPU. */
bool memory_find(CUdeviceptr address, int gpu, bool for_writing, struct device_run *out);
bool memory_is_pinned(const void *pointer, size_t size);
void memory_report_leaks(void);

/* ---- streams.c ---- */

/* Whether queued work touches the range, of device or of host addresses. */
bool streams_use(uint64_t start, uint64_t size);
void streams_report_leaks(void);
