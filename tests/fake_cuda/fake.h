/* The fake libcuda.so.1. Where hardware is undefined it takes the harshest reading, and reports a
 * violation even if the caller ignores the code. Its functions are defined against the real
 * header, so the compiler checks each prototype. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "tests/fake_cuda/machine.h"

#define GARBAGE 0xA5
#define HOST_PAGE_BYTES (4 * KIB)

static inline void *host_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address;
}

/* A device's primary context. */
struct CUctx_st {
    int gpu; /* Its number in the machine, which is not its ordinal. */
    int retain_count;
    CUstream default_stream; /* Made on first use. */
    bool has_page_tables;    /* Charged at the process's first mapping, until it ends. */
    bool is_charged_as_peer; /* Likewise, at the first grant of another GPU's memory. */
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
int ordinal_of(const uint8_t uuid[16]);   /* -1 if the GPU is hidden. */
NEVER_NULL void *must_allocate(size_t size);

/* ---- bus.c: FAKE_CUDA_BUS ---- */

/* Queues a copy on the bus, and gives the time at which it ends; 0 if no bus is modelled. */
uint64_t bus_book(int gpu, bool is_upload, uint64_t size, uint64_t not_before);
/* The call in progress is to wait for that end. It does so in bus_sleep, without the lock. */
void bus_await(uint64_t end);
void bus_sleep(void);

/* ---- captures.c ---- */

/* Whether work for the stream goes into a graph, and so does not run. */
bool captures_record(CUstream stream);
/* A wait for a stream, or with NULL for the current context, spoils a capture there. */
CUresult captures_allow_wait(CUstream stream);

/* ---- contents.c: bytes, of which only those that were copied in cost RAM ---- */

struct contents;
/* Kept in the file `fd`, which has contents_storage_bytes(size), or privately if that is -1. A new
 * file holds garbage. NULL if it cannot be mapped. */
struct contents *contents_new(uint64_t size, int fd);
uint64_t contents_storage_bytes(uint64_t size);
struct contents *contents_of_host(void *memory);
void contents_free(struct contents *contents);
void contents_write(struct contents *contents, uint64_t offset, const void *source, uint64_t size);
void contents_read(const struct contents *contents, uint64_t offset, void *target, uint64_t size);
void contents_fill(struct contents *contents, uint64_t offset, uint8_t value, uint64_t size);

/* ---- physical.c ---- */

struct physical {
    enum origin { PRIVATE, EXPORTABLE, IMPORTED, UNCHARGED } origin;
    int gpu;
    int makers_ordinal; /* The GPU's ordinal in the process that made it. */
    bool is_for_rdma;
    uint64_t size;
    unsigned references; /* The handle and each mapping. */
    struct contents *contents;
    struct share_fds {
        int storage, token;
    } fds;            /* If exportable. */
    int share;        /* If exportable: its number in the usage file. */
    void *token_page; /* If imported. */
};

/* NULL if there is no room. */
struct physical *physical_new(int gpu, uint64_t size);
struct physical *physical_new_uncharged(int gpu, uint64_t size);
struct physical *physical_new_exportable(int gpu, uint64_t size);
struct physical *physical_of_host(int gpu, void *memory, uint64_t size);
void physical_free(struct physical *physical);
CUresult physical_export(const struct physical *physical, int *out);
/* A foreign fd or a hidden GPU is no violation, since only trying can tell. */
CUresult physical_import(int fd, struct physical **out);

/* ---- host.c ---- */

bool host_is_pinned(uint64_t start, uint64_t size);
/* Adds a line to the file FAKE_CUDA_COPY_LOG, if that is set: the direction, the copy's size, and
 * the size of the pinned block that is the host's side, or 0. */
void host_log_copy(const char *direction, uint64_t start, uint64_t size);
/* Whether the range can be the host's side of a copy. */
CUresult host_check_copy(uint64_t start, uint64_t size, bool for_writing);
void host_reset_context(const struct CUctx_st *context);
void host_report_leaks(void);

/* ---- memory.c ---- */

/* The mapped memory at an address, as far as it runs on. */
struct device_run {
    struct contents *contents;
    uint64_t offset, size;
};

/* False unless the address is mapped with access for the GPU. */
bool memory_find(CUdeviceptr address, int gpu, bool for_writing, struct device_run *out);
/* Whether it is pinned or managed. */
bool memory_is_seen_by_cpu(CUdeviceptr address);
void memory_report_leaks(void);

/* ---- streams.c ---- */

/* Whether queued work touches the range, of device or of host addresses. */
bool streams_use(uint64_t start, uint64_t size);
void streams_reset_context(struct CUctx_st *context);
void streams_report_leaks(void);
