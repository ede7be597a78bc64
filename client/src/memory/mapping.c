#include "client/src/memory/mapping.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/src/base/parents.h"
#include "client/src/memory/map_socket.h"
#include "common/units.h"
#include "common/uuid.h"

/* Room to align a memfd's mapping, and to leave the page behind it unused. */
#define SPARE_ADDRESS_BYTES (2 * MAX_ALIGNMENT)

/* Mappings that were closed when this process's work could not be waited for. */
static pthread_mutex_t unfinished_lock = PTHREAD_MUTEX_INITIALIZER;
static struct mappings unfinished;
static _Atomic bool has_unfinished;

/* The client retains it too, so that it lasts from one mapping to the next. */
static gpupool_error *retain_context(gpupool_client *client, const char *uuid,
                                     struct mapping *mapping)
{
    INVARIANT(!client_is_locked(client));
    gpupool_error *error = gpu_find(uuid, &mapping->gpu.ordinal);
    int ordinal = mapping->gpu.ordinal;
    if (error && strstr(uuid, SIMULATED_UUID_END))
        error = error_wrap(error, "it is simulated, and needs the export line of the daemon's log");
    if (!error)
        error = gpu_retain(ordinal, &mapping->context);
    if (error && !error_is(error, STATUS_OUT_OF_MEMORY))
        error =
            error_restate(error, STATUS_NOT_MAPPABLE, "this process cannot use the GPU %s", uuid);
    TRY(error);

    CUcontext same;
    TRY(gpu_retain(ordinal, &same));
    if (atomic_fetch_or(&client->retained_gpus, gpu_bit(ordinal)) & gpu_bit(ordinal))
        gpu_release(ordinal);
    return NULL;
}

void mappings_release_contexts(gpupool_client *client)
{
    INVARIANT(!client_is_locked(client));
    mappings_finish_closing();
    for (int ordinal = 0; ordinal < MAX_GPUS; ordinal++)
        if (client->retained_gpus & gpu_bit(ordinal))
            gpu_release(ordinal);
}

/* Pushed and popped, so that the program's own current context survives. */
static gpupool_error *push_context(const struct mapping *mapping)
{
    if (!mapping->context)
        return NULL;
    return CUDA(cuCtxPushCurrent_v2, mapping->context);
}

static gpupool_error *pop_context(const struct mapping *mapping)
{
    CUcontext popped;
    if (!mapping->context)
        return NULL;
    return CUDA(cuCtxPopCurrent_v2, &popped);
}

static int protection(bool is_writable)
{
    return is_writable ? PROT_READ | PROT_WRITE : PROT_READ;
}

static gpupool_error *protect_pages(const struct mapping *mapping, bool is_writable)
{
    if (mprotect(mapping->pointer, mapping->size_bytes, protection(is_writable)) != 0)
        return error_new(STATUS_INTERNAL, "cannot protect the mapping: %s", strerror(errno));
    return NULL;
}

static gpupool_error *pin(struct mapping *mapping, bool is_writable)
{
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    if (!is_writable)
        flags |= CU_MEMHOSTREGISTER_READ_ONLY;
    TRY(CUDA(cuMemHostRegister_v2, mapping->pointer, mapping->size_bytes, flags));
    gpupool_error *error =
        CUDA(cuMemHostGetDevicePointer_v2, &mapping->gpu.address, mapping->pointer, 0);
    if (error)
        error_free(CUDA(cuMemHostUnregister, mapping->pointer));
    return error;
}

static gpupool_error *unpin(struct mapping *mapping)
{
    if (mapping->gpu.address)
        TRY(CUDA(cuMemHostUnregister, mapping->pointer));
    mapping->gpu.address = 0;
    return NULL;
}

/* Some GPUs pin only writable pages. Once those are pinned, the CPU can still be kept from them. */
static gpupool_error *protect_memfd(struct mapping *mapping, bool is_writable)
{
    bool pins_read_only = false;
    if (!mapping->context)
        return protect_pages(mapping, is_writable);
    TRY(gpu_pins_read_only(mapping->gpu.ordinal, &pins_read_only));
    if (pins_read_only)
        TRY(unpin(mapping));
    if (!mapping->gpu.address) {
        TRY(protect_pages(mapping, is_writable || !pins_read_only));
        TRY(pin(mapping, is_writable || !pins_read_only));
    }
    return protect_pages(mapping, is_writable);
}

static gpupool_error *map_memfd(struct mapping *mapping, int descriptor, bool is_writable)
{
    size_t size = mapping->size_bytes;
    void *addresses = mmap(NULL, size + SPARE_ADDRESS_BYTES, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void *pointer = (void *)(uintptr_t)round_up((uintptr_t)addresses, MAX_ALIGNMENT);
    gpupool_error *error = NULL;
    if (addresses == MAP_FAILED || mmap(pointer, size, protection(is_writable),
                                        MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED)
        error = error_new(STATUS_OUT_OF_HOST_MEMORY,
                          "cannot map %s: %s; check ulimit -v and vm.max_map_count",
                          format_size(size).text, strerror(errno));
    mapping->pointer = pointer;
    mapping->host_addresses = addresses;
    mapping->reached_by = mapping->context ? ALL_GPUS : 0;
    if (!error && mapping->context) {
        error = protect_memfd(mapping, is_writable);
        if (error)
            error_free(unpin(mapping));
    }
    if (error && addresses != MAP_FAILED)
        munmap(addresses, size + SPARE_ADDRESS_BYTES);
    return error;
}

/* A copy between GPUs may be a kernel on one that touches the other's memory. A peer that refuses,
 * perhaps for lack of memory of its own, is no reason to go without the mapping. */
static void grant_peers(struct mapping *mapping, bool is_writable)
{
    gpu_set peers = gpu_peers(mapping->gpu.ordinal);
    for (int ordinal = 0; ordinal < MAX_GPUS; ordinal++) {
        if (!(peers & gpu_bit(ordinal)))
            continue;
        gpupool_error *error = cuda_grant(&mapping->gpu, ordinal, is_writable);
        if (!error)
            mapping->reached_by |= gpu_bit(ordinal);
        error_free(error);
    }
}

static gpupool_error *map_handle(struct mapping *mapping, int descriptor, bool is_writable)
{
    CUmemGenericAllocationHandle handle = 0;
    mapping->gpu.size = mapping->size_bytes;
    TRY(cuda_import(descriptor, &handle));
    gpupool_error *error = cuda_map(&mapping->gpu, handle, is_writable);
    mapping->pointer = (void *)(uintptr_t)mapping->gpu.address;
    mapping->reached_by = gpu_bit(mapping->gpu.ordinal);
    if (!error)
        grant_peers(mapping, is_writable);
    /* The mapping keeps the memory. */
    error_free(CUDA(cuMemRelease, handle));
    return error;
}

static gpupool_error *map_descriptor(const struct server *server, const struct map_answer *answer,
                                     const PbAllocation *allocation, struct mapping *mapping)
{
    const PbMapResponse *reply = answer->reply;
    bool is_memfd = reply->kind == DESCRIPTOR_KIND(MEMFD);
    if (answer->descriptor < 0 || reply->size_bytes < allocation->size_bytes ||
        reply->size_bytes > MAX_SIZE_BYTES ||
        !(is_memfd || (reply->kind == DESCRIPTOR_KIND(CUDA) && *reply->gpu)))
        return bad_reply(server, "has no memory that this library can map");
    mapping->size_bytes = reply->size_bytes;
    if (*reply->gpu)
        TRY(retain_context(server->client, reply->gpu, mapping));
    TRY(push_context(mapping));
    gpupool_error *error;
    if (is_memfd)
        error = map_memfd(mapping, answer->descriptor, !reply->sealed);
    else
        error = map_handle(mapping, answer->descriptor, !reply->sealed);
    /* To report a failed pop would lose a mapping that has been made. */
    error_free(pop_context(mapping));
    return error;
}

static void destroy(struct mapping *mapping)
{
    if (mapping->context)
        gpu_release(mapping->gpu.ordinal);
    /* A forked child has the connection too. It still has a memfd's pages, but no GPU memory. */
    if (!mapping->host_addresses)
        shutdown(mapping->connection, SHUT_RDWR);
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
    /* The job's leases on all servers, since the list may spell this one's address another way. If
     * the list is bad, taking a lease reports that. */
    struct parents job;
    error_free(parents_on(NULL, &job));
    request.job_lease_ids = job.ids;
    request.n_job_lease_ids = job.count;
    struct mapping *mapping = calloc(1, sizeof *mapping);
    if (!mapping)
        return error_no_memory();
    gpupool_error *error = map_socket_call(lease->server, &request, -1, &answer);
    if (error) {
        free(mapping);
        return error;
    }

    mapping->connection = answer.connection;
    answer.connection = -1;
    error = map_descriptor(lease->server, &answer, allocation, mapping);
    map_answer_clear(&answer);
    if (error)
        destroy(mapping);
    else
        *out = mapping;
    return error;
}

static gpupool_error *protect_handle(const struct mapping *mapping, bool is_writable)
{
    for (int ordinal = 0; ordinal < MAX_GPUS; ordinal++)
        if (mapping->reached_by & gpu_bit(ordinal))
            TRY(cuda_grant(&mapping->gpu, ordinal, is_writable));
    return NULL;
}

gpupool_error *mapping_protect(struct mapping *mapping, bool is_writable)
{
    TRY(gpus_wait(mapping->reached_by));
    TRY(push_context(mapping));
    gpupool_error *error;
    if (mapping->host_addresses)
        error = protect_memfd(mapping, is_writable);
    else
        error = protect_handle(mapping, is_writable);
    return error_first(error, pop_context(mapping));
}

static gpupool_error *unmap(struct mapping *mapping)
{
    if (!mapping->host_addresses)
        return cuda_unmap(&mapping->gpu);
    TRY(unpin(mapping));
    munmap(mapping->host_addresses, mapping->size_bytes + SPARE_ADDRESS_BYTES);
    return NULL;
}

static void close_later(struct mapping *mapping)
{
    pthread_mutex_lock(&unfinished_lock);
    SLIST_INSERT_HEAD(&unfinished, mapping, in_list);
    has_unfinished = true;
    pthread_mutex_unlock(&unfinished_lock);
}

void mapping_close(struct mapping *mapping)
{
    if (!mapping)
        return;
    /* Unmapping does not wait for queued work, which would then fault. */
    gpupool_error *error = gpus_wait(mapping->reached_by);
    bool can_try_again = error && !error_is(error, STATUS_DEVICE_FAILED);
    if (!error)
        error = push_context(mapping);
    if (!error) {
        error = unmap(mapping);
        error_free(pop_context(mapping));
    }
    if (can_try_again)
        close_later(mapping);
    else if (error)
        free(mapping); /* What a broken context keeps stays orphaned until the process ends. */
    else
        destroy(mapping);
    error_free(error);
}

void mappings_close_all(struct mappings *mappings)
{
    while (!SLIST_EMPTY(mappings)) {
        struct mapping *mapping = SLIST_FIRST(mappings);
        SLIST_REMOVE_HEAD(mappings, in_list);
        mapping_close(mapping);
    }
}

void mappings_finish_closing(void)
{
    if (!has_unfinished)
        return;
    pthread_mutex_lock(&unfinished_lock);
    struct mappings taken = unfinished;
    SLIST_INIT(&unfinished);
    has_unfinished = false;
    pthread_mutex_unlock(&unfinished_lock);
    mappings_close_all(&taken);
}
