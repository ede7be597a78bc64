/* Addresses, physical memory and mappings. Device addresses are PROT_NONE, so the CPU faults on
 * them, and new memory of every kind holds garbage. */
#include <limits.h>
#include <string.h>
#include <sys/mman.h>

#include "common/text.h"
#include "common/units.h"
#include "tests/fake_cuda/objects.h"

#define PAGE_TABLE_BYTES (2 * MIB)

static struct objects mappings, handles;

static uint64_t granule_bytes(void)
{
    uint64_t bytes = 2 * MIB;
    const char *wanted = text_from_environment("FAKE_CUDA_GRANULE");
    if (wanted)
        error_free(parse_size(wanted, &bytes));
    return bytes;
}

static bool is_within(const struct object *object, enum kind kind, uint64_t start, uint64_t size)
{
    return object && object->kind == kind && range_fits(start - object->start, size, object->size);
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
    CUmemAllocationProp rest = *kind;
    rest.allocFlags.gpuDirectRDMACapable = 0;
    REQUIRE(!rest.win32HandleMetaData &&
                memcmp(&rest.allocFlags, &zero.allocFlags, sizeof zero.allocFlags) == 0,
            "reserved fields must be zero");
    if (kind->allocFlags.gpuDirectRDMACapable && machine_has_quirk("no-rdma"))
        return violation(CUDA_ERROR_NOT_SUPPORTED, "the GPU has no GPUDirect RDMA");
    REQUIRE(kind->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            "the fake exports only POSIX fds");
    if (kind->requestedHandleTypes && machine_has_mode("no-export"))
        return violation(CUDA_ERROR_NOT_SUPPORTED, "the GPU cannot export memory");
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

static CUmemGenericAllocationHandle add_handle(struct physical *physical)
{
    static uint64_t last_handle = 0x1000; /* Values are never reused, so a stale one is caught. */
    struct object handle = {
        .start = ++last_handle, .size = 1, .kind = HANDLE, .physical = physical};
    return add(&handles, handle)->start;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size,
                     const CUmemAllocationProp *kind, unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(size && size % granule_bytes() == 0, "the size is not a multiple of the granule");
    REQUIRE(flags == 0, "flags must be 0");
    CUresult result = check_kind(kind);
    if (result != CUDA_SUCCESS)
        return result;
    int gpu = context_of(kind->location.id)->gpu;
    struct physical *physical =
        kind->requestedHandleTypes ? physical_new_exportable(gpu, size) : physical_new(gpu, size);
    if (!physical)
        return CUDA_ERROR_OUT_OF_MEMORY;
    physical->makers_ordinal = kind->location.id;
    physical->is_for_rdma = kind->allocFlags.gpuDirectRDMACapable;
    *out = add_handle(physical);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    struct object *object = exactly(&handles, handle, HANDLE);
    REQUIRE(object, "the handle is stale or unknown");
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "the fake exports only POSIX fds");
    REQUIRE(flags == 0, "flags must be 0");
    REQUIRE(object->physical->origin != IMPORTED, "only its maker can export memory");
    REQUIRE(object->physical->origin == EXPORTABLE, "the handle was not made for export");
    return physical_export(object->physical, out);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *out, void *fd,
                                        CUmemAllocationHandleType type)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "the fake imports only POSIX fds");
    REQUIRE((uintptr_t)fd <= INT_MAX, "this is not the value of an fd");
    if (machine_has_mode("no-export"))
        return CUDA_ERROR_NOT_SUPPORTED;
    struct physical *physical = NULL;
    CUresult result = physical_import((int)(uintptr_t)fd, &physical);
    if (result == CUDA_SUCCESS)
        *out = add_handle(physical);
    return result;
}

static int own_ordinal(const struct physical *physical)
{
    return ordinal_of(machine_gpu(physical->gpu)->uuid);
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *out,
                                                CUmemGenericAllocationHandle handle)
{
    ENTER(NEEDS_CONTEXT);
    struct object *object = exactly(&handles, handle, HANDLE);
    REQUIRE(object, "the handle is stale or unknown");
    *out = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, own_ordinal(object->physical)},
        .allocFlags.gpuDirectRDMACapable = object->physical->is_for_rdma,
    };
    if (object->physical->origin != PRIVATE)
        out->requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (machine_has_quirk("exporters-ordinal"))
        out->location.id = object->physical->makers_ordinal;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    const struct object *mapping = overlapping(&mappings, address, 1);
    if (!mapping)
        return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)out = own_ordinal(mapping->physical);
    else if (attribute == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE)
        *(bool *)out = mapping->physical->is_for_rdma;
    else
        return violation(CUDA_ERROR_INVALID_VALUE, "the fake has no attribute %d", attribute);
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

static bool charge_once(bool *is_charged, int gpu, uint64_t bytes)
{
    *is_charged = *is_charged || usage_charge(gpu, bytes, 0);
    return *is_charged;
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
    /* Not a violation: an importer has only the exporter's word for the size. */
    if (size != object->physical->size && object->physical->origin == IMPORTED)
        return CUDA_ERROR_INVALID_VALUE;
    REQUIRE(size == object->physical->size, "only a whole handle can be mapped");
    REQUIRE(address % granule_bytes() == 0, "the address is not a multiple of the granule");
    REQUIRE(is_within(overlapping(&regions, address, 1), RESERVATION, address, size),
            "the addresses are not reserved");
    REQUIRE(!overlapping(&mappings, address, size), "the addresses are already mapped");
    struct CUctx_st *home = context_of(own_ordinal(object->physical));
    if (machine_has_quirk("page-tables") &&
        !charge_once(&home->has_page_tables, home->gpu, PAGE_TABLE_BYTES))
        return CUDA_ERROR_OUT_OF_MEMORY;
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

static CUresult grant(struct object *mapping, struct CUctx_st *context, CUmemAccess_flags flags)
{
    int gpu = context->gpu;
    bool is_peer = gpu != mapping->physical->gpu;
    /* Not a violation: an importer may have only the exporter's word for the GPU. */
    if (is_peer && !machine_are_peers(gpu, mapping->physical->gpu)) {
        if (mapping->physical->origin == IMPORTED)
            return CUDA_ERROR_INVALID_DEVICE;
        return violation(CUDA_ERROR_INVALID_DEVICE, "the GPUs are not peers");
    }
    if (is_peer && machine_has_quirk("peer-contexts") && context->retain_count == 0 &&
        !charge_once(&context->is_charged_as_peer, gpu, machine_gpu(gpu)->model.context_bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint32_t bit = 1U << gpu;
    mapping->readers &= ~bit;
    mapping->writers &= ~bit;
    if (flags & CU_MEM_ACCESS_FLAGS_PROT_READ)
        mapping->readers |= bit;
    if (flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        mapping->writers |= bit;
    return CUDA_SUCCESS;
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
        REQUIRE(access[i].flags <= CU_MEM_ACCESS_FLAGS_PROT_READ ||
                    access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                "unknown flags");
        for (uint64_t at = address; at < address + size;) {
            struct object *mapping = exactly(&mappings, at, MAPPING);
            CUresult result = grant(mapping, context, access[i].flags);
            if (result != CUDA_SUCCESS)
                return result;
            at += mapping->size;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *out, const CUmemLocation *location, CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    const struct object *mapping = overlapping(&mappings, address, 1);
    const struct CUctx_st *context = context_of(location->id);
    REQUIRE(mapping && context, "the address is not mapped, or the location is unknown");
    uint32_t bit = 1U << context->gpu;
    *out = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (mapping->readers & bit)
        *out = CU_MEM_ACCESS_FLAGS_PROT_READ;
    if (mapping->writers & bit)
        *out = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(is_whole_mappings(address, size), "the range is not a run of whole mappings");
    /* Like hardware it does not wait: the work faults when it runs. */
    if (streams_use(address, size))
        violation(CUDA_SUCCESS, "queued work uses the memory");
    for (struct object *mapping = overlapping(&mappings, address, size); mapping;
         mapping = overlapping(&mappings, address, size))
        drop(&mappings, mapping);
    return CUDA_SUCCESS;
}

static CUresult allocate_plain(CUdeviceptr *out, size_t size, enum kind kind)
{
    REQUIRE(size, "the size is 0");
    struct object *region = add_region(PLAIN, size, granule_bytes(), PROT_NONE);
    if (!region)
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t rounded = round_up(size, granule_bytes());
    struct physical *physical;
    if (kind == MANAGED && machine_has_quirk("lazy-managed"))
        physical = physical_new_uncharged(current_context()->gpu, rounded);
    else
        physical = physical_new(current_context()->gpu, rounded);
    if (!physical) {
        drop_region(region);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    uint32_t bit = 1U << physical->gpu;
    *out = add(&mappings, (struct object){.start = region->start,
                                          .size = size,
                                          .kind = kind,
                                          .physical = physical,
                                          .readers = bit,
                                          .writers = bit})
               ->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_plain(out, size, PLAIN);
}

/* The CPU cannot touch it. It takes device memory at once, or with lazy-managed never. */
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL, "the fake attaches only globally");
    if (machine_has_mode("no-managed"))
        return violation(CUDA_ERROR_NOT_SUPPORTED, "the GPU has no managed memory");
    return allocate_plain(out, size, MANAGED);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    struct object *region = exactly(&regions, address, PLAIN);
    REQUIRE(region, "this is not a live block of cuMemAlloc_v2");
    drop(&mappings, overlapping(&mappings, address, 1));
    return drop_region(region);
}

bool memory_find(CUdeviceptr address, int gpu, bool for_writing, struct device_run *out)
{
    struct object *mapping = overlapping(&mappings, address, 1);
    if (!mapping)
        mapping = host_view_at(address);
    if (!mapping || !((for_writing ? mapping->writers : mapping->readers) & 1U << gpu))
        return false;
    uint64_t offset = address - mapping->start;
    *out = (struct device_run){mapping->physical->contents, offset, mapping->size - offset};
    return true;
}

bool memory_is_seen_by_cpu(CUdeviceptr address)
{
    struct object *mapping = overlapping(&mappings, address, 1);
    return mapping ? mapping->kind == MANAGED : host_view_at(address) != NULL;
}

void memory_report_leaks(void)
{
    report_leaked(&regions, "reservations or blocks");
    report_leaked(&mappings, "mappings");
    report_leaked(&handles, "handles");
}
