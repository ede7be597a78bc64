/* Pinned and registered host memory, and the addresses at which a GPU sees it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/fake_cuda/objects.h"

#define REGISTER_FLAGS \
    (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY)

/* A view is a block's or a registration's addresses on the device. */
static struct objects registrations, views;

/* The pinned block or registration that overlaps the range. */
static struct object *find_pinned(uint64_t start, uint64_t size)
{
    struct object *region = overlapping(&regions, start, size);
    return region && region->kind == PINNED ? region : overlapping(&registrations, start, size);
}

void host_log_copy(const char *direction, uint64_t start, uint64_t size)
{
    const char *path = getenv("FAKE_CUDA_COPY_LOG");
    FILE *log = path ? fopen(path, "ae") : NULL;
    if (!log)
        return;
    const struct object *pinned = find_pinned(start, size);
    (void)fprintf(log, "%s %" PRIu64 " %" PRIu64 "\n", direction, size, pinned ? pinned->size : 0);
    (void)fclose(log);
}

static bool add_view(struct object *owner, bool is_elsewhere)
{
    uint64_t start = owner->start, skipped = start % HOST_PAGE_BYTES;
    if (is_elsewhere) {
        void *base = mmap(NULL, skipped + owner->size, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (base == MAP_FAILED)
            return false;
        start = (uintptr_t)base + skipped;
    }
    struct physical *physical =
        physical_of_host(current_context()->gpu, host_pointer(owner->start), owner->size);
    owner->view = add(&views, (struct object){.start = start,
                                              .size = owner->size,
                                              .kind = MAPPING,
                                              .physical = physical,
                                              .readers = owner->readers,
                                              .writers = owner->writers});
    return true;
}

static CUresult drop_view(struct object *owner)
{
    struct object *view = owner->view;
    if (streams_use(owner->start, owner->size) || (view && streams_use(view->start, view->size)))
        return become_sticky(violation(CUDA_ERROR_ILLEGAL_ADDRESS, "queued work uses the memory"));
    if (!view)
        return CUDA_SUCCESS;
    uint64_t skipped = view->start % HOST_PAGE_BYTES;
    if (view->start != owner->start)
        munmap(host_pointer(view->start - skipped), skipped + view->size);
    drop(&views, view);
    return CUDA_SUCCESS;
}

static uint32_t gpus_allowed(bool is_portable)
{
    return is_portable ? UINT32_MAX : 1U << current_context()->gpu;
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(size && flags < 8, "the size is 0, or the flags are unknown");
    bool is_combined = flags & CU_MEMHOSTALLOC_WRITECOMBINED;
    if (is_combined && faults_inject("write-combined"))
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct object *region = add_region(PINNED, size, HOST_PAGE_BYTES, PROT_READ | PROT_WRITE);
    if (!region)
        return CUDA_ERROR_OUT_OF_MEMORY;
    region->readers = gpus_allowed(flags & CU_MEMHOSTALLOC_PORTABLE);
    region->writers = region->readers;
    if (flags & CU_MEMHOSTALLOC_DEVICEMAP && !add_view(region, is_combined)) {
        drop_region(region);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *out = memset(host_pointer(region->start), GARBAGE, size);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    struct object *region = exactly(&regions, (uintptr_t)pointer, PINNED);
    REQUIRE(region, "this is not a live block of cuMemHostAlloc");
    CUresult result = drop_view(region);
    return result == CUDA_SUCCESS ? drop_region(region) : result;
}

/* It asks the kernel instead of touching the pages, which would cost their RAM. */
static bool cpu_may_use(uint64_t start, uint64_t size, bool for_writing)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) {
        machine_report("registering host memory needs /proc");
        return false;
    }
    char *line = NULL, *rest;
    size_t capacity = 0;
    uint64_t at = start;
    while (at - start < size && getline(&line, &capacity, maps) > 0) {
        uint64_t from = strtoull(line, &rest, 16), to = strtoull(rest + 1, &rest, 16);
        if (from <= at && at < to && rest[1] == 'r' && (!for_writing || rest[2] == 'w'))
            at = to;
    }
    free(line);
    (void)fclose(maps);
    return at - start >= size;
}

CUresult cuMemHostRegister_v2(void *pointer, size_t size, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    uint64_t start = (uintptr_t)pointer;
    bool is_read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    REQUIRE(size && !(flags & ~(unsigned)REGISTER_FLAGS), "the size is 0, or a flag is unknown");
    if (is_read_only && machine_has_quirk("no-read-only-pins"))
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(cpu_may_use(start, size, !is_read_only), "the pages are not all %s",
            is_read_only ? "readable" : "writable");
    if (find_pinned(start, size))
        return violation(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the range is already pinned");
    uint32_t gpus = gpus_allowed(flags & CU_MEMHOSTREGISTER_PORTABLE);
    struct object *registration =
        add(&registrations, (struct object){.start = start,
                                            .size = size,
                                            .kind = REGISTERED,
                                            .context = current_context(),
                                            .readers = gpus,
                                            .writers = is_read_only ? 0 : gpus});
    if (flags & CU_MEMHOSTREGISTER_DEVICEMAP && !add_view(registration, true)) {
        drop(&registrations, registration);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    struct object *registration = exactly(&registrations, (uintptr_t)pointer, REGISTERED);
    if (!registration)
        return violation(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "no registration starts here");
    if (!cpu_may_use(registration->start, registration->size, false))
        violation(CUDA_SUCCESS, "the pages were unmapped while they were registered");
    CUresult result = drop_view(registration);
    if (result == CUDA_SUCCESS)
        drop(&registrations, registration);
    return result;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *out, void *pointer, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags == 0, "flags must be 0");
    struct object *owner = find_pinned((uintptr_t)pointer, 1);
    REQUIRE(owner && owner->view, "the memory was not pinned with DEVICEMAP");
    REQUIRE(owner->readers & 1U << current_context()->gpu, "the memory is not PORTABLE");
    *out = owner->view->start + ((uintptr_t)pointer - owner->start);
    return CUDA_SUCCESS;
}

struct object *host_view_at(uint64_t address)
{
    return overlapping(&views, address, 1);
}

bool host_is_pinned(uint64_t start, uint64_t size)
{
    struct object *owner = find_pinned(start, 1);
    return owner && range_fits(start - owner->start, size, owner->size);
}

CUresult host_check_copy(uint64_t start, uint64_t size, bool for_writing)
{
    if (size == 0)
        return CUDA_SUCCESS;
    struct object *owner = find_pinned(start, size);
    REQUIRE(owner || (start && !overlapping(&regions, start, 1) && !host_view_at(start)),
            "the host pointer is NULL or a device address");
    REQUIRE(!owner || host_is_pinned(start, size), "only part of the host range is pinned");
    REQUIRE(!owner || !for_writing || owner->writers, "the host range is registered READ_ONLY");
    return CUDA_SUCCESS;
}

void host_reset_context(const struct CUctx_st *context)
{
    struct object *registration;
    RB_FOREACH (registration, objects, &registrations)
        if (registration->context == context)
            violation(CUDA_SUCCESS, "the last release destroys a registration of host memory");
}

void host_report_leaks(void)
{
    report_leaked(&registrations, "registrations of host memory");
}
