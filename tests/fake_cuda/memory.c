/* Addresses, physical memory and mappings. Device addresses are PROT_NONE, so the CPU faults on
 * them, and new memory of every kind holds garbage. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/text.h"
#include "common/tree.h"
#include "common/units.h"
#include "tests/fake_cuda/fake.h"

#define GARBAGE 0xA5
#define HOST_PAGE_BYTES (4 * KIB)
/* Not all of what the driver calls free can be had. */
#define UNUSABLE_BYTES (4 * MIB)

struct physical {
    int gpu;
    uint64_t size;
    unsigned references; /* The handle and each mapping. */
    struct contents *contents;
};

enum kind { RESERVATION, PLAIN, PINNED, MAPPING, HANDLE };

/* A range of addresses, or a handle. */
struct object {
    uint64_t start, size;
    enum kind kind;
    struct physical *physical;
    uint32_t readers, writers; /* A mapping's access: a bit for each GPU. */
    RB_ENTRY(object) link;
};

static int compare_objects(const struct object *a, const struct object *b)
{
    return compare_u64(a->start, b->start);
}

RB_HEAD(objects, object);
TREE_DEFINE(objects, object, link, compare_objects)

static struct objects regions, mappings, handles;

static uint64_t granule_bytes(void)
{
    uint64_t bytes = 2 * MIB;
    const char *wanted = text_from_environment("FAKE_CUDA_GRANULE");
    if (wanted)
        error_free(parse_size(wanted, &bytes));
    return bytes;
}

static struct object *add(struct objects *set, struct object value)
{
    struct object *object = must_allocate(sizeof *object);
    *object = value;
    if (object->physical)
        object->physical->references++;
    RB_INSERT(objects, set, object);
    return object;
}

static void drop(struct objects *set, struct object *object)
{
    struct physical *physical = object->physical;
    if (physical && --physical->references == 0) {
        ledger_refund(physical->gpu, physical->size);
        contents_free(physical->contents);
        free(physical);
    }
    RB_REMOVE(objects, set, object);
    free(object);
}

/* The last object that overlaps the range. */
static struct object *overlapping(struct objects *set, uint64_t start, uint64_t size)
{
    struct object *last = objects_floor(set, &(struct object){.start = start + size - 1});
    return last && last->start + last->size > start ? last : NULL;
}

static struct object *exactly(struct objects *set, uint64_t start, enum kind kind)
{
    struct object *object = overlapping(set, start, 1);
    return object && object->start == start && object->kind == kind ? object : NULL;
}

static bool is_within(const struct object *object, enum kind kind, uint64_t start, uint64_t size)
{
    return object && object->kind == kind && range_fits(start - object->start, size, object->size);
}

static struct object *add_region(enum kind kind, uint64_t size, uint64_t alignment, int protection)
{
    char *base = mmap(NULL, size + alignment, protection,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return NULL;
    uint64_t skipped = round_up((uintptr_t)base, alignment) - (uintptr_t)base;
    uint64_t kept = round_up(size, HOST_PAGE_BYTES);
    if (skipped)
        munmap(base, skipped);
    munmap(base + skipped + kept, alignment - skipped);
    return add(&regions,
               (struct object){.start = (uintptr_t)base + skipped, .size = size, .kind = kind});
}

static CUresult drop_region(struct object *region)
{
    if (streams_use(region->start, region->size))
        return become_sticky(violation(CUDA_ERROR_ILLEGAL_ADDRESS, "queued work uses the memory"));
    munmap((void *)(uintptr_t)region->start, region->size);
    drop(&regions, region);
    return CUDA_SUCCESS;
}

static struct physical *physical_new(int gpu, uint64_t size)
{
    if (!ledger_charge(gpu, size, UNUSABLE_BYTES))
        return NULL;
    struct physical *physical = must_allocate(sizeof *physical);
    *physical = (struct physical){gpu, size, 0, contents_new(size, GARBAGE)};
    return physical;
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(size && size % HOST_PAGE_BYTES == 0 && hint % HOST_PAGE_BYTES == 0,
            "the size and the hint must be multiples of the host's page");
    REQUIRE(alignment == 0 || is_power_of_two(alignment), "the alignment is not a power of two");
    REQUIRE(flags == 0, "flags must be 0");
    struct object *region =
        add_region(RESERVATION, size, max_u64(alignment, granule_bytes()), PROT_NONE);
    if (!region)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *out = region->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_INIT);
    struct object *region = exactly(&regions, address, RESERVATION);
    REQUIRE(region && region->size == size, "this is not exactly one reservation");
    REQUIRE(!overlapping(&mappings, address, size), "the addresses are still mapped");
    return drop_region(region);
}

static CUresult check_kind(const CUmemAllocationProp *kind)
{
    static const CUmemAllocationProp zero;
    REQUIRE(kind->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            "the fake makes only device memory");
    REQUIRE(!kind->win32HandleMetaData &&
                memcmp(&kind->allocFlags, &zero.allocFlags, sizeof zero.allocFlags) == 0,
            "reserved fields must be zero");
    if (!context_of(kind->location.id))
        return violation(CUDA_ERROR_INVALID_DEVICE, "there is no device %d", kind->location.id);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags option)
{
    ENTER(NEEDS_INIT);
    REQUIRE(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, "unknown option");
    CUresult result = check_kind(kind);
    if (result == CUDA_SUCCESS)
        *out = granule_bytes();
    return result;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size,
                     const CUmemAllocationProp *kind, unsigned long long flags)
{
    static uint64_t last_handle = 0x1000; /* Values are never reused, so a stale one is caught. */
    ENTER(NEEDS_CONTEXT);
    REQUIRE(size && size % granule_bytes() == 0, "the size is not a multiple of the granule");
    REQUIRE(flags == 0, "flags must be 0");
    CUresult result = check_kind(kind);
    if (result != CUDA_SUCCESS)
        return result;
    struct physical *physical = physical_new(context_of(kind->location.id)->gpu, size);
    if (!physical)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *out = add(&handles,
               (struct object){
                   .start = ++last_handle, .size = 1, .kind = HANDLE, .physical = physical})
               ->start;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(NEEDS_CONTEXT);
    struct object *object = exactly(&handles, handle, HANDLE);
    REQUIRE(object, "the handle is stale or unknown");
    drop(&handles, object);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    struct object *object = exactly(&handles, handle, HANDLE);
    REQUIRE(object, "the handle is stale or unknown");
    if (offset)
        return violation(CUDA_ERROR_NOT_SUPPORTED, "the offset must be 0");
    REQUIRE(flags == 0, "flags must be 0");
    REQUIRE(size == object->physical->size, "only a whole handle can be mapped");
    REQUIRE(address % granule_bytes() == 0, "the address is not a multiple of the granule");
    REQUIRE(is_within(overlapping(&regions, address, 1), RESERVATION, address, size),
            "the addresses are not reserved");
    REQUIRE(!overlapping(&mappings, address, size), "the addresses are already mapped");
    add(&mappings,
        (struct object){
            .start = address, .size = size, .kind = MAPPING, .physical = object->physical});
    return CUDA_SUCCESS;
}

static bool is_whole_mappings(uint64_t address, uint64_t size)
{
    uint64_t at = address;
    for (struct object *mapping;
         at < address + size && (mapping = exactly(&mappings, at, MAPPING));)
        at += mapping->size;
    return size && at == address + size;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(is_whole_mappings(address, size), "the range is not a run of whole mappings");
    for (size_t i = 0; i < count; i++) {
        struct CUctx_st *context = context_of(access[i].location.id);
        REQUIRE(context && access[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE,
                "unknown location");
        uint32_t bit = 1U << context->gpu;
        for (uint64_t at = address; at < address + size;) {
            struct object *mapping = exactly(&mappings, at, MAPPING);
            REQUIRE(mapping->physical->gpu == context->gpu, "the fake's GPUs have no peer access");
            mapping->readers = access[i].flags & CU_MEM_ACCESS_FLAGS_PROT_READ ? bit : 0;
            mapping->writers = access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0;
            at += mapping->size;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(is_whole_mappings(address, size), "the range is not a run of whole mappings");
    /* Like hardware it does not wait: the work faults when it runs. */
    if (streams_use(address, size))
        violation(CUDA_SUCCESS, "queued work uses the memory");
    for (struct object *mapping; (mapping = overlapping(&mappings, address, size));)
        drop(&mappings, mapping);
    return CUDA_SUCCESS;
}

static CUresult allocate_plain(CUdeviceptr *out, size_t size)
{
    REQUIRE(size, "the size is 0");
    struct object *region = add_region(PLAIN, size, granule_bytes(), PROT_NONE);
    struct physical *physical =
        region ? physical_new(current_context()->gpu, round_up(size, granule_bytes())) : NULL;
    if (!physical) {
        if (region)
            drop_region(region);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    uint32_t bit = 1U << physical->gpu;
    *out = add(&mappings, (struct object){.start = region->start,
                                          .size = size,
                                          .kind = PLAIN,
                                          .physical = physical,
                                          .readers = bit,
                                          .writers = bit})
               ->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_plain(out, size);
}

/* Harsher than hardware: it takes device memory at once, and the CPU cannot touch it. */
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL, "the fake attaches only globally");
    return machine_has_mode("no-managed")
               ? violation(CUDA_ERROR_NOT_SUPPORTED, "the GPU has no managed memory")
               : allocate_plain(out, size);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    struct object *region = exactly(&regions, address, PLAIN);
    REQUIRE(region, "this is not a live block of cuMemAlloc_v2");
    drop(&mappings, exactly(&mappings, address, PLAIN));
    return drop_region(region);
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(size && flags < 8, "the size is 0, or the flags are unknown");
    if (flags & CU_MEMHOSTALLOC_WRITECOMBINED && faults_inject("write-combined"))
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct object *region = add_region(PINNED, size, HOST_PAGE_BYTES, PROT_READ | PROT_WRITE);
    if (!region)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *out = memset((void *)(uintptr_t)region->start, GARBAGE, size);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    struct object *region = exactly(&regions, (uintptr_t)pointer, PINNED);
    REQUIRE(region, "this is not a live block of cuMemHostAlloc");
    return drop_region(region);
}

bool memory_find(CUdeviceptr address, int gpu, bool for_writing, struct device_run *out)
{
    struct object *mapping = overlapping(&mappings, address, 1);
    if (!mapping || !((for_writing ? mapping->writers : mapping->readers) & 1U << gpu))
        return false;
    uint64_t offset = address - mapping->start;
    *out = (struct device_run){mapping->physical->contents, offset, mapping->size - offset};
    return true;
}

bool memory_is_pinned(const void *pointer, size_t size)
{
    return is_within(overlapping(&regions, (uintptr_t)pointer, 1), PINNED, (uintptr_t)pointer,
                     size);
}

void memory_report_leaks(void)
{
    const struct {
        struct objects *set;
        const char *name;
    } sets[] = {
        {&regions, "reservations or blocks"}, {&mappings, "mappings"}, {&handles, "handles"}};
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        size_t count = 0;
        struct object *object;
        RB_FOREACH (object, objects, sets[i].set)
            count++;
        if (count)
            machine_report("leak: %zu %s", count, sets[i].name);
    }
}
