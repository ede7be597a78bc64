#include "tests/programs/gpu.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

/* Every argument of these calls is an integer or a pointer, so one type serves for all. */
static void call(const char *name, const uint64_t arguments[5])
{
    int (*function)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(library && (*(void **)&function = dlsym(library, name)));
    if (function(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]) != 0)
        scenario_fail(__FILE__, __LINE__, name);
}

#define CU(name, ...) call(#name, (uint64_t[5]){__VA_ARGS__})
#define AT(variable) ((uintptr_t)(&(variable)))

static void enter(int ordinal)
{
    uint64_t context = 0;
    CU(cuDevicePrimaryCtxRetain, AT(context), (uint64_t)ordinal);
    CU(cuCtxPushCurrent_v2, context);
}

static void leave(int ordinal)
{
    uint64_t context = 0;
    CU(cuCtxPopCurrent_v2, AT(context));
    CU(cuDevicePrimaryCtxRelease_v2, (uint64_t)ordinal);
}

bool is_on_gpu(void)
{
    gpupool_device_properties properties = {.struct_size = sizeof properties};
    OK(gpupool_get_device_properties(client, 0, &properties));
    return properties.kind == GPUPOOL_DEVICE_CUDA;
}

gpupool_pointer_info info_of(gpupool_client *owner, const void *pointer)
{
    gpupool_pointer_info info = {.struct_size = sizeof info};
    OK(gpupool_get_pointer_info(owner, pointer, &info));
    return info;
}

void mapped_fill(const gpupool_pointer_info *block, uint8_t value)
{
    if (!block->gpu_address) {
        memset(block->host_address, value, block->size_bytes);
        return;
    }
    enter(block->cuda_ordinal);
    CU(cuMemsetD8Async, block->gpu_address, value, block->size_bytes, 0);
    leave(block->cuda_ordinal);
}

void wait_for_gpu(const gpupool_pointer_info *block)
{
    if (!block->gpu_address)
        return;
    enter(block->cuda_ordinal);
    CU(cuCtxSynchronize, 0);
    leave(block->cuda_ordinal);
}

bool mapped_holds(const gpupool_pointer_info *block, uint8_t value)
{
    uint8_t *found = random_bytes(block->size_bytes, 7);
    wait_for_gpu(block);
    if (block->host_address) {
        memcpy(found, block->host_address, block->size_bytes);
    } else {
        enter(block->cuda_ordinal);
        CU(cuMemcpyDtoH_v2, (uintptr_t)found, block->gpu_address, block->size_bytes);
        leave(block->cuda_ordinal);
    }
    bool holds = found[0] == value && memcmp(found, found + 1, block->size_bytes - 1) == 0;
    free(found);
    return holds;
}

bool is_read_only(const gpupool_pointer_info *block)
{
    /* The kernel says EFAULT where the program would fault. */
    int zeros = open("/dev/zero", O_RDONLY | O_CLOEXEC);
    bool faults = read(zeros, block->host_address, 1) < 0;
    close(zeros);
    return faults;
}

bool has_current_context(void)
{
    uint64_t context = 0;
    CU(cuCtxGetCurrent, AT(context));
    return context != 0;
}

struct own_memory own_memory_new(size_t size)
{
    enum { PINNED = 1, POSIX_FD = 1, DEVICE = 1, READ_WRITE = 3 };
    const int kind[8] = {PINNED, POSIX_FD, DEVICE}, access[3] = {DEVICE, 0, READ_WRITE};
    struct own_memory memory = {.block.size_bytes = size};
    uint64_t context = 0;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, AT(context), 0);
    enter(0);
    CU(cuMemCreate, AT(memory.handle), size, AT(kind), 0);
    CU(cuMemAddressReserve, AT(memory.block.gpu_address), size, 0, 0, 0);
    CU(cuMemMap, memory.block.gpu_address, size, 0, memory.handle, 0);
    CU(cuMemSetAccess, memory.block.gpu_address, size, AT(access), 1);
    CU(cuMemExportToShareableHandle, AT(memory.descriptor), memory.handle, POSIX_FD, 0);
    leave(0);
    return memory;
}

void own_memory_free(const struct own_memory *memory)
{
    enter(0);
    CU(cuMemUnmap, memory->block.gpu_address, memory->block.size_bytes);
    CU(cuMemAddressFree, memory->block.gpu_address, memory->block.size_bytes);
    CU(cuMemRelease, memory->handle);
    leave(0);
    CU(cuDevicePrimaryCtxRelease_v2, 0);
}
