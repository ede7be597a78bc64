/* What the probe's questions work with: one GPU, and other processes to share it with. */
#pragma once

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/cuda/driver.h"
#include "common/units.h"

/* The calls for sharing and capturing, which the probe finds for itself. */
#define SHARING_SYMBOLS(X) \
    X(cuMemExportToShareableHandle) \
    X(cuMemImportFromShareableHandle) \
    X(cuMemGetAllocationPropertiesFromHandle) \
    X(cuStreamBeginCapture_v2) \
    X(cuStreamEndCapture) \
    X(cuMemHostRegister_v2) \
    X(cuMemHostGetDevicePointer_v2)

static struct {
    SHARING_SYMBOLS(SYMBOL_SLOT)
} sharing;

static CUcontext context;
static CUstream stream;
static CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                   .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
static size_t granule;
static CUdeviceptr base;
static uint64_t free_at_start;

static void must(gpupool_error *error)
{
    if (error) {
        printf("could not ask: %s\n", error->message);
        (void)fflush(stdout);
        _Exit(1);
    }
}

static void require(bool holds, const char *what)
{
    if (!holds)
        must(error_new(STATUS_INTERNAL, "%s failed", what));
}

#define MUST_SHARE(function, ...) must(cuda_error(sharing.function(__VA_ARGS__), #function))
#define MUST(...) must(CUDA(__VA_ARGS__))
/* Prints a call's code. */
#define ASK(what, function, ...) printf("%s: %d\n", what, cuda.function(__VA_ARGS__))

static uint64_t free_now(void)
{
    size_t free_bytes = 0, total_bytes = 0;
    MUST(cuMemGetInfo_v2, &free_bytes, &total_bytes);
    return free_bytes;
}

static const char *yes_or_no(bool holds)
{
    return holds ? "yes" : "no";
}

static bool has_second_gpu(void)
{
    int count = 0;
    MUST(cuDeviceGetCount, &count);
    if (count < 2)
        puts("there is only one GPU");
    return count >= 2;
}

static CUmemGenericAllocationHandle create(size_t size)
{
    CUmemGenericAllocationHandle handle = 0;
    MUST(cuMemCreate, &handle, size, &kind, 0);
    return handle;
}

static CUresult allow(CUdeviceptr address, size_t size)
{
    return cuda.cuMemSetAccess(
        address, size, &(CUmemAccessDesc){kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1);
}

static void bring_up(CUdeviceptr address, size_t size)
{
    MUST(cuMemMap, address, size, 0, create(size), 0);
    must(cuda_error(allow(address, size), "cuMemSetAccess"));
}

static void *pinned(size_t size, unsigned flags)
{
    void *block = NULL;
    MUST(cuMemHostAlloc, &block, size, flags);
    return block;
}

static double lap_us(uint64_t *since)
{
    uint64_t before = *since;
    *since = monotonic_ns();
    return (double)(*since - before) / 1000;
}

/* That this succeeds also answers whether every symbol resolves, and whether the driver gives the
 * pool's 32 addresses for each byte. */
static void set_up(void)
{
    size_t total_bytes = 0;
    must(cuda_load());
    void *library = library_open("libcuda.so.1");
#define FIND(name) require(library_find(library, #name, &sharing.name), "finding " #name);
    SHARING_SYMBOLS(FIND)
    MUST(cuDevicePrimaryCtxSetFlags_v2, 0, CU_CTX_SCHED_BLOCKING_SYNC);
    MUST(cuDevicePrimaryCtxRetain, &context, 0);
    MUST(cuCtxSetCurrent, context);
    MUST(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    MUST(cuMemGetAllocationGranularity, &granule, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    MUST(cuDeviceTotalMem_v2, &total_bytes, 0);
    MUST(cuMemAddressReserve, &base, 32 * round_up(total_bytes, granule), 0, 0, 0);
    free_at_start = free_now();
}

/* ---- Sharing ---- */

#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

static CUmemGenericAllocationHandle create_exportable(size_t size)
{
    CUmemGenericAllocationHandle handle = 0;
    CUmemAllocationProp exportable = kind;
    exportable.requestedHandleTypes = POSIX_FD;
    MUST(cuMemCreate, &handle, size, &exportable, 0);
    return handle;
}

static int export_fd(CUmemGenericAllocationHandle handle)
{
    int fd = -1;
    MUST_SHARE(cuMemExportToShareableHandle, &fd, handle, POSIX_FD, 0);
    return fd;
}

static CUresult try_import(int fd, CUmemGenericAllocationHandle *out)
{
    return sharing.cuMemImportFromShareableHandle(out, (void *)(uintptr_t)fd, POSIX_FD);
}

/* Maps it at `base` as a client would, so that only the mapping holds the memory. */
static void import_and_map(int fd, size_t size, CUmemAccess_flags access)
{
    CUmemGenericAllocationHandle handle = 0;
    must(cuda_error(try_import(fd, &handle), "cuMemImportFromShareableHandle"));
    close(fd);
    MUST(cuMemMap, base, size, 0, handle, 0);
    MUST(cuMemRelease, handle);
    MUST(cuMemSetAccess, base, size, &(CUmemAccessDesc){kind.location, access}, 1);
}

static void write_byte(CUdeviceptr address, uint8_t value)
{
    MUST(cuMemsetD8Async, address, value, 1, stream);
    MUST(cuStreamSynchronize, stream);
}

static uint8_t read_byte(CUdeviceptr address)
{
    uint8_t value = 0;
    MUST(cuMemcpyDtoHAsync_v2, &value, address, 1, stream);
    MUST(cuStreamSynchronize, stream);
    return value;
}

/* Sends `fd`, or if that is -1 receives one. */
static int pass_fd(int link, int fd)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof fd)];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof fd),
                            .cmsg_level = SOL_SOCKET,
                            .cmsg_type = SCM_RIGHTS}};
    char byte = 0;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    require((fd < 0 ? recvmsg(link, &message, 0) : sendmsg(link, &message, MSG_NOSIGNAL)) == 1,
            "passing an fd");
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    return fd;
}

/* Another probe, whose standard input is the other end of the link. */
struct partner {
    pid_t pid;
    int link;
};

static struct partner start_partner(char *role)
{
    int ends[2];
    pid_t pid = 0;
    posix_spawn_file_actions_t actions;
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "socketpair");
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    char *arguments[] = {program_invocation_name, role, NULL};
    require(posix_spawnp(&pid, arguments[0], &actions, NULL, arguments, environ) == 0, role);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    return (struct partner){pid, ends[0]};
}

static void await_partner(struct partner partner)
{
    int status = 0;
    require(waitpid(partner.pid, &status, 0) == partner.pid && status == 0, "the other process");
}
