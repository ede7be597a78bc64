#include "client/src/mapping.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/units.h"
#include "common/uuid.h"

/* Room to align a memfd's mapping, and to leave the page behind it unused. */
#define SPARE_ADDRESS_BYTES (2 * MAX_ALIGNMENT)

static gpupool_error *load_driver(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_loaded;
    pthread_mutex_lock(&lock);
    gpupool_error *error = is_loaded ? NULL : cuda_load();
    is_loaded = !error;
    pthread_mutex_unlock(&lock);
    return error;
}

/* By its UUID, since this process may number the GPUs otherwise than the server. */
static gpupool_error *find_gpu(const char *uuid, struct mapping *mapping)
{
    /* The prefix tells a MIG slice from a GPU, and is not part of the number. */
    const char *wanted = strchr(uuid, '-');
    int count = 0;
    TRY(load_driver());
    TRY(CUDA(cuDeviceGetCount, &count));
    for (mapping->gpu.ordinal = 0; wanted && mapping->gpu.ordinal < count; mapping->gpu.ordinal++) {
        CUuuid bytes;
        char text[64];
        TRY(CUDA(cuDeviceGet, &mapping->device, mapping->gpu.ordinal));
        TRY(CUDA(cuDeviceGetUuid_v2, &bytes, mapping->device));
        format_uuid(text, sizeof text, "-", (const uint8_t *)bytes.bytes);
        if (strcasecmp(text, wanted) == 0)
            return NULL;
    }
    return error_new(STATUS_NOT_FOUND,
                     "it is not among the %d that CUDA shows; check CUDA_VISIBLE_DEVICES and the "
                     "container's GPUs",
                     count);
}

static gpupool_error *retain_context(const char *uuid, struct mapping *mapping)
{
    CUcontext context = NULL;
    gpupool_error *error = find_gpu(uuid, mapping);
    if (error)
        return error_restate(error, STATUS_NOT_MAPPABLE, "this process cannot use the GPU %s",
                             uuid);
    TRY(CUDA(cuDevicePrimaryCtxRetain, &context, mapping->device));
    mapping->context = context;
    return NULL;
}

/* Pushed and popped, so that the program's own current context survives. */
static gpupool_error *enter(const struct mapping *mapping)
{
    return mapping->context ? CUDA(cuCtxPushCurrent_v2, mapping->context) : NULL;
}

static gpupool_error *leave(const struct mapping *mapping, gpupool_error *error)
{
    CUcontext popped;
    return mapping->context ? error_first(error, CUDA(cuCtxPopCurrent_v2, &popped)) : error;
}

static int protection(bool is_writable)
{
    return PROT_READ | (is_writable ? PROT_WRITE : 0);
}

static gpupool_error *pin(struct mapping *mapping)
{
    if (!mapping->context)
        return NULL;
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                     (mapping->is_writable ? 0 : CU_MEMHOSTREGISTER_READ_ONLY);
    TRY(CUDA(cuMemHostRegister_v2, mapping->pointer, mapping->size_bytes, flags));
    gpupool_error *error =
        CUDA(cuMemHostGetDevicePointer_v2, &mapping->gpu.address, mapping->pointer, 0);
    return error ? error_first(error, CUDA(cuMemHostUnregister, mapping->pointer)) : NULL;
}

static gpupool_error *unpin(struct mapping *mapping)
{
    if (mapping->gpu.address)
        TRY(CUDA(cuMemHostUnregister, mapping->pointer));
    mapping->gpu.address = 0;
    return NULL;
}

static gpupool_error *map_memfd(struct mapping *mapping, int descriptor)
{
    size_t size = mapping->size_bytes;
    void *addresses = mmap(NULL, size + SPARE_ADDRESS_BYTES, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void *pointer = (void *)(uintptr_t)round_up((uintptr_t)addresses, MAX_ALIGNMENT);
    gpupool_error *error = NULL;
    if (addresses == MAP_FAILED || mmap(pointer, size, protection(mapping->is_writable),
                                        MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED)
        error = error_new(STATUS_OUT_OF_HOST_MEMORY,
                          "cannot map %s: %s; check ulimit -v and vm.max_map_count",
                          format_size(size).text, strerror(errno));
    mapping->pointer = pointer;
    mapping->host_addresses = addresses;
    if (!error)
        error = pin(mapping);
    if (error && addresses != MAP_FAILED)
        munmap(addresses, size + SPARE_ADDRESS_BYTES);
    return error;
}

static gpupool_error *map_handle(struct mapping *mapping, int descriptor)
{
    CUmemGenericAllocationHandle handle = 0;
    mapping->gpu.size = mapping->size_bytes;
    TRY(cuda_import(descriptor, mapping->gpu.ordinal, &handle));
    gpupool_error *error = cuda_map(&mapping->gpu, handle, mapping->is_writable);
    mapping->pointer = (void *)(uintptr_t)mapping->gpu.address;
    /* The mapping keeps the memory. */
    error_free(CUDA(cuMemRelease, handle));
    return error;
}

static gpupool_error *map_answer(const struct server *server, const struct map_answer *answer,
                                 const PbAllocation *allocation, struct mapping *mapping)
{
    const PbMapResponse *reply = answer->reply;
    bool is_memfd = reply->kind == DESCRIPTOR_KIND(MEMFD);
    if (answer->descriptor < 0 || reply->size_bytes < allocation->size_bytes ||
        reply->size_bytes > MAX_SIZE_BYTES ||
        !(is_memfd || (reply->kind == DESCRIPTOR_KIND(CUDA) && *reply->gpu)))
        return bad_reply(server, "has no memory that this library can map");
    mapping->size_bytes = reply->size_bytes;
    mapping->is_writable = !reply->sealed;
    if (*reply->gpu)
        TRY(retain_context(reply->gpu, mapping));
    TRY(enter(mapping));
    gpupool_error *error = (is_memfd ? map_memfd : map_handle)(mapping, answer->descriptor);
    /* To report a failed pop would lose a mapping that has been made. */
    error_free(leave(mapping, NULL));
    return error;
}

static void forget(struct mapping *mapping)
{
    if (mapping->context)
        error_free(CUDA(cuDevicePrimaryCtxRelease_v2, mapping->device));
    /* Not shutdown: a forked child that still has the memory has the connection too. */
    if (mapping->connection >= 0)
        close(mapping->connection);
    free(mapping);
}

gpupool_error *mapping_open(const gpupool_lease *lease, const PbAllocation *allocation,
                            struct mapping **out)
{
    PbCreateMapTicketRequest request = pb_create_map_ticket_request();
    struct map_answer answer;
    request.lease_id = lease->id;
    request.allocation_id = allocation->id;
    struct mapping *mapping = calloc(1, sizeof *mapping);
    gpupool_error *error =
        mapping ? map_socket_call(lease->server, &request, -1, &answer) : error_no_memory();
    if (error) {
        free(mapping);
        return error;
    }

    mapping->connection = answer.connection;
    error = map_answer(lease->server, &answer, allocation, mapping);
    if (answer.descriptor >= 0)
        close(answer.descriptor);
    wire_free(answer.reply);
    if (error)
        forget(mapping);
    else
        *out = mapping;
    return error;
}

static gpupool_error *protect(struct mapping *mapping, bool is_writable)
{
    if (mapping->context)
        TRY(cuda_error(cuda.cuCtxSynchronize(), "cuCtxSynchronize"));
    if (!mapping->host_addresses)
        return cuda_protect(&mapping->gpu, is_writable);
    TRY(unpin(mapping));
    if (mprotect(mapping->pointer, mapping->size_bytes, protection(is_writable)) != 0)
        return error_new(STATUS_INTERNAL, "cannot protect the mapping: %s", strerror(errno));
    mapping->is_writable = is_writable;
    return pin(mapping);
}

gpupool_error *mapping_protect(struct mapping *mapping, bool is_writable)
{
    TRY(enter(mapping));
    return leave(mapping, protect(mapping, is_writable));
}

static gpupool_error *unmap(struct mapping *mapping)
{
    /* Unmapping does not wait for queued work, which would then fault. */
    if (mapping->context)
        TRY(cuda_error(cuda.cuCtxSynchronize(), "cuCtxSynchronize"));
    if (!mapping->host_addresses)
        return cuda_unmap(&mapping->gpu);
    TRY(unpin(mapping));
    munmap(mapping->host_addresses, mapping->size_bytes + SPARE_ADDRESS_BYTES);
    return NULL;
}

void mapping_close(struct mapping *mapping)
{
    if (!mapping)
        return;
    gpupool_error *error = enter(mapping);
    if (!error) {
        error = unmap(mapping);
        error_free(leave(mapping, NULL));
    }
    /* Memory that a broken context keeps stays orphaned, as it truly is, until the process ends. */
    if (error) {
        mapping->connection = -1;
        mapping->context = NULL;
    }
    error_free(error);
    forget(mapping);
}
