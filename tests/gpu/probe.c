/* Asks the driver what its documentation leaves open. Each question runs in a process of its own,
 * since some fault on purpose, and nothing is cleaned up.
 * Usage: probe QUESTION, or no arguments for the list. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/cuda/driver.h"
#include "common/units.h"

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

#define MUST(...) must(CUDA(__VA_ARGS__))
/* Prints a call's code. */
#define ASK(what, function, ...) printf("%s: %d\n", what, cuda.function(__VA_ARGS__))

static uint64_t free_now(void)
{
    size_t free_bytes = 0, total_bytes = 0;
    MUST(cuMemGetInfo_v2, &free_bytes, &total_bytes);
    return free_bytes;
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

/* ---- Behaviour: the fake should give the same answers ---- */

static void granularity(void)
{
    size_t recommended = 0;
    MUST(cuMemGetAllocationGranularity, &recommended, &kind, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    printf("minimum: %s\nrecommended: %s\n", format_size(granule).text,
           format_size(recommended).text);
}

static void misused_reservations(void)
{
    CUdeviceptr address;
    ASK("a size that is no multiple of a page", cuMemAddressReserve, &address, 100, 0, 0, 0);
    ASK("an alignment of 3", cuMemAddressReserve, &address, granule, 3, 0, 0);
    ASK("flags", cuMemAddressReserve, &address, granule, 0, 0, 1);
    ASK("1 EiB", cuMemAddressReserve, &address, TIB << 20, 0, 0, 0);
    MUST(cuMemAddressReserve, &address, 2 * granule, 0, 0, 0);
    ASK("freeing half", cuMemAddressFree, address, granule);
    bring_up(address, granule);
    ASK("freeing while mapped", cuMemAddressFree, address, 2 * granule);
}

static void misused_creates(void)
{
    CUmemGenericAllocationHandle handle;
    ASK("half a granule", cuMemCreate, &handle, granule / 2, &kind, 0);
    ASK("flags", cuMemCreate, &handle, granule, &kind, 1);
    ASK("more than there is", cuMemCreate, &handle, round_up(2 * free_at_start, granule), &kind, 0);
    kind.location.id = 99;
    ASK("an unknown device", cuMemCreate, &handle, granule, &kind, 0);
}

static void misused_mappings(void)
{
    CUmemGenericAllocationHandle handle = create(2 * granule);
    ASK("an offset", cuMemMap, base, granule, granule, handle, 0);
    ASK("part of a handle", cuMemMap, base + 4 * granule, granule, 0, handle, 0);
    ASK("more than the handle", cuMemMap, base + 8 * granule, 3 * granule, 0, handle, 0);
    ASK("an odd address", cuMemMap, base + 12 * granule + 4096, 2 * granule, 0, handle, 0);
    bring_up(base + 16 * granule, 2 * granule);
    ASK("twice", cuMemMap, base + 16 * granule, 2 * granule, 0, handle, 0);
    printf("access to unmapped addresses: %d\n", allow(base + 20 * granule, granule));
    ASK("unmapping half", cuMemUnmap, base + 16 * granule, granule);
    ASK("unmapping nothing", cuMemUnmap, base + 20 * granule, granule);
}

static void no_current_context(void)
{
    CUmemGenericAllocationHandle handle = create(granule), other;
    CUdeviceptr address;
    size_t size;
    MUST(cuCtxSetCurrent, NULL);
    ASK("reserve", cuMemAddressReserve, &address, granule, 0, 0, 0);
    ASK("create", cuMemCreate, &other, granule, &kind, 0);
    ASK("map", cuMemMap, base, granule, 0, handle, 0);
    printf("set access: %d\n", allow(base, granule));
    ASK("unmap", cuMemUnmap, base, granule);
    ASK("release", cuMemRelease, handle);
    ASK("free memory", cuMemGetInfo_v2, &size, &size);
}

static void report_aftermath(void)
{
    size_t size;
    ASK("the wait", cuStreamSynchronize, stream);
    ASK("a later call", cuMemGetInfo_v2, &size, &size);
}

static void copy_to_unmapped_memory(void)
{
    ASK("the copy", cuMemcpyHtoDAsync_v2, base, pinned(MIB, 0), MIB, stream);
    report_aftermath();
}

static void copy_without_access(void)
{
    MUST(cuMemMap, base, granule, 0, create(granule), 0);
    ASK("the copy", cuMemcpyHtoDAsync_v2, base, pinned(MIB, 0), MIB, stream);
    report_aftermath();
}

static void unmap_under_queued_work(void)
{
    const size_t size = 256 * MIB;
    bring_up(base, size);
    for (int i = 0; i < 200; i++)
        MUST(cuMemsetD8Async, base, 1, size, stream);
    ASK("the unmap", cuMemUnmap, base, size);
    report_aftermath();
}

static void a_fault_and_other_devices(void)
{
    CUcontext other = NULL;
    size_t size;
    int count = 0;
    MUST(cuDeviceGetCount, &count);
    if (count < 2) {
        puts("there is only one GPU");
        return;
    }
    MUST(cuDevicePrimaryCtxRetain, &other, 1);
    unmap_under_queued_work();
    ASK("switching to the other GPU", cuCtxSetCurrent, other);
    ASK("a call on it", cuMemGetInfo_v2, &size, &size);
}

static void fresh_memory(void)
{
    uint8_t *found = pinned(granule, 0);
    CUmemGenericAllocationHandle handle = create(granule);
    MUST(cuMemMap, base, granule, 0, handle, 0);
    allow(base, granule);
    MUST(cuMemsetD8Async, base, 0xAB, granule, stream);
    MUST(cuStreamSynchronize, stream);
    MUST(cuMemUnmap, base, granule);
    MUST(cuMemRelease, handle);
    bring_up(base, granule);
    MUST(cuMemcpyDtoHAsync_v2, found, base, granule, stream);
    MUST(cuStreamSynchronize, stream);
    printf("reads as zero: %s\n",
           found[0] || memcmp(found, found + 1, granule - 1) != 0 ? "no" : "yes");
}

/* ---- Measures: these mean something only on hardware ---- */

static void memory_overheads(void)
{
    size_t total_bytes = 0;
    MUST(cuDeviceTotalMem_v2, &total_bytes, 0);
    printf("in use with one context: %s\n", format_size(total_bytes - free_at_start).text);
    for (uint64_t at = 0; at < GIB; at += 4 * granule)
        bring_up(base + at, 4 * granule);
    uint64_t mapped = free_now();
    printf("taken beyond 1 GiB of extents: %s\n",
           format_size(subtract_floor(free_at_start - GIB, mapped)).text);
    MUST(cuMemsetD8Async, base, 0, GIB, stream);
    MUST(cuStreamSynchronize, stream);
    printf("taken by the first fill: %s\n", format_size(subtract_floor(mapped, free_now())).text);
}

static void filling_the_device(void)
{
    CUmemGenericAllocationHandle handle = 0;
    uint64_t size = round_down(free_at_start, granule), count = 0;
    for (int tries = 0; tries < 512 && cuda.cuMemCreate(&handle, size, &kind, 0); tries++)
        size -= granule;
    printf("left free by the largest single handle: %s\n", format_size(free_now()).text);
    cuda.cuMemRelease(handle);

    CUresult result;
    while ((result = cuda.cuMemCreate(&handle, granule, &kind, 0)) == CUDA_SUCCESS)
        count++;
    printf("handles of one granule: %" PRIu64 ", then code %d\n", count, result);
    printf("left free by those: %s\n", format_size(free_now()).text);
}

static double lap_us(uint64_t *since)
{
    uint64_t before = *since;
    *since = monotonic_ns();
    return (double)(*since - before) / 1000;
}

static void time_one_extent(const char *prefix, uint64_t size)
{
    uint64_t since = monotonic_ns();
    CUmemGenericAllocationHandle handle = create(size);
    double created = lap_us(&since);
    MUST(cuMemMap, base, size, 0, handle, 0);
    double mapped = lap_us(&since);
    allow(base, size);
    double allowed = lap_us(&since);
    MUST(cuMemUnmap, base, size);
    double unmapped = lap_us(&since);
    MUST(cuMemRelease, handle);
    printf("%s%s: create %.0f, map %.0f, access %.0f, unmap %.0f, release %.0f us\n", prefix,
           format_size(size).text, created, mapped, allowed, unmapped, lap_us(&since));
}

static void extent_times(void)
{
    time_one_extent("the first, ", granule);
    for (uint64_t size = granule; size <= min_u64(8 * GIB, free_at_start / 2); size *= 4)
        time_one_extent("", size);

    void *host = pinned(64 * MIB, 0);
    bring_up(base + GIB, 64 * MIB);
    for (int i = 0; i < 32; i++)
        MUST(cuMemcpyHtoDAsync_v2, base + GIB, host, 64 * MIB, stream);
    time_one_extent("behind 2 GiB of copies, ", 4 * granule);
    MUST(cuStreamSynchronize, stream);
}

/* GB/s through one slot, with a wait after each piece as the backend has. */
static double copy_rate(void *slot, size_t size, bool is_upload)
{
    const uint64_t total = 256 * MIB;
    uint64_t since = monotonic_ns();
    for (uint64_t at = 0; at < total; at += size) {
        if (is_upload)
            MUST(cuMemcpyHtoDAsync_v2, base + at, slot, size, stream);
        else
            MUST(cuMemcpyDtoHAsync_v2, slot, base + at, size, stream);
        MUST(cuStreamSynchronize, stream);
    }
    return (double)total / lap_us(&since) / 1000;
}

static void print_copy_rates(const char *name, void *slot, size_t size)
{
    double up = copy_rate(memset(slot, 1, size), size, true);
    printf("%s, %s pieces: %.1f GB/s up, %.1f down\n", name, format_size(size).text, up,
           copy_rate(slot, size, false));
}

static void transfer_rates(void)
{
    static char pageable[MIB];
    bring_up(base, GIB);
    uint64_t since = monotonic_ns();
    for (int round = 0; round < 2; round++) {
        MUST(cuMemsetD8Async, base, 0, GIB, stream);
        MUST(cuStreamSynchronize, stream);
        printf("%s fill of 1 GiB: %.0f us\n", round ? "second" : "first", lap_us(&since));
    }
    void *slot = pinned(16 * MIB, 0);
    printf("pinning 16 MiB: %.0f us\n", lap_us(&since));
    for (size_t size = 256 * KIB; size <= 16 * MIB; size *= 4)
        print_copy_rates("pinned", slot, size);
    print_copy_rates("write-combined", pinned(MIB, CU_MEMHOSTALLOC_WRITECOMBINED), MIB);
    print_copy_rates("pageable", pageable, MIB);
}

/* That this succeeds also answers whether every symbol resolves, and whether the driver gives the
 * pool's 32 addresses for each byte. */
static void set_up(void)
{
    size_t total_bytes = 0;
    must(cuda_load());
    MUST(cuDevicePrimaryCtxSetFlags_v2, 0, CU_CTX_SCHED_BLOCKING_SYNC);
    MUST(cuDevicePrimaryCtxRetain, &context, 0);
    MUST(cuCtxSetCurrent, context);
    MUST(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    MUST(cuMemGetAllocationGranularity, &granule, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    MUST(cuDeviceTotalMem_v2, &total_bytes, 0);
    MUST(cuMemAddressReserve, &base, 32 * round_up(total_bytes, granule), 0, 0, 0);
    free_at_start = free_now();
}

#define BEHAVIOUR(name) \
    { \
        "behaviour", #name, name \
    }
#define MEASURE(name) \
    { \
        "measure", #name, name \
    }

int main(int argc, char **argv)
{
    static const struct {
        const char *kind, *name;
        void (*ask)(void);
    } questions[] = {
        BEHAVIOUR(granularity),
        BEHAVIOUR(misused_reservations),
        BEHAVIOUR(misused_creates),
        BEHAVIOUR(misused_mappings),
        BEHAVIOUR(no_current_context),
        BEHAVIOUR(copy_to_unmapped_memory),
        BEHAVIOUR(copy_without_access),
        BEHAVIOUR(unmap_under_queued_work),
        BEHAVIOUR(a_fault_and_other_devices),
        BEHAVIOUR(fresh_memory),
        MEASURE(memory_overheads),
        MEASURE(filling_the_device),
        MEASURE(extent_times),
        MEASURE(transfer_rates),
    };
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; i < COUNT_OF(questions); i++) {
        if (argc < 2) {
            printf("%s %s\n", questions[i].kind, questions[i].name);
        } else if (strcmp(argv[1], questions[i].name) == 0) {
            set_up();
            questions[i].ask();
            _Exit(0);
        }
    }
    return argc < 2 ? 0 : 2;
}
