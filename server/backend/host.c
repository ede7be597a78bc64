/* The host device: RAM behind the same pool as a GPU.
 *
 * A pool's addresses are one anonymous mapping whose pages cost RAM only once written. An extent is
 * therefore just a charge against the device's size, and unmapping drops the pages. Until then,
 * memory that was in full use keeps its pages when it is cleared, since to fault them in again
 * would take longer than the next write itself. With a vault, the mapping is of a memfd instead. */
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <uv.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "common/units.h"
#include "server/backend/cgroup.h"
#include "server/backend/memfd.h"
#include "server/base/digest.h"

#define GRANULE_BYTES (2 * MIB)
/* From this size zeroing goes by pages. To write zeros to all would make untouched ones cost RAM.
 */
#define ZERO_BY_PAGES_FROM_BYTES (64 * KIB)
/* So many pages are kept or dropped together. */
enum { PAGES_AT_ONCE = 512 };
/* A pool's memfd is sparse, and larger than any pool. */
#define POOL_FILE_BYTES (128 * TIB)
/* Dropping pages holds a lock that the other threads' malloc may need. */
#define DROP_AT_ONCE_BYTES (16 * MIB)

struct host {
    struct backend backend;
    uint64_t page_bytes;
    _Atomic uint64_t created_bytes;
};

static struct host *host_of(struct backend *self)
{
    return CONTAINER_OF(self, struct host, backend);
}

static char *bytes_at(uint64_t address)
{
    return (char *)(uintptr_t)address;
}

static void advise_on_pool(void *base, uint64_t size)
{
    /* A core dump must not hold clients' data. */
    (void)madvise(base, size, MADV_DONTDUMP);
    /* Or, on some machines, each byte that is written could cost a huge page. */
    (void)madvise(base, size, MADV_NOHUGEPAGE);
}

static gpupool_error *host_reserve_addresses(struct backend *self, enum heap_kind heap,
                                             uint64_t size, uint64_t *out_base)
{
    (void)heap;
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return error_new(STATUS_OUT_OF_HOST_MEMORY,
                         "cannot reserve %s of addresses for a host device of %s: %s; lower "
                         "--host-memory, or check ulimit -v and vm.overcommit_memory",
                         format_size(size).text,
                         format_size(self->properties.total_memory_bytes).text, strerror(errno));
    advise_on_pool(base, size);
    *out_base = (uintptr_t)base;
    return NULL;
}

static gpupool_error *host_make_keepable(struct backend *self)
{
    int trial;
    TRY(memfd_create_sealed(POOL_FILE_BYTES, &trial));
    close(trial);
    self->can_keep[HEAP_DEVICE] = true;
    return NULL;
}

static gpupool_error *host_back_addresses(struct backend *self, uint64_t base, uint64_t size,
                                          int *descriptor)
{
    INVARIANT(self->can_keep[HEAP_DEVICE] && size <= POOL_FILE_BYTES);
    int file = *descriptor;
    if (file < 0)
        TRY(memfd_create_sealed(POOL_FILE_BYTES, &file));
    if (mmap(bytes_at(base), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_NORESERVE,
             file, (off_t)((POOL_FILE_BYTES - size) / 2)) == MAP_FAILED) {
        gpupool_error *error =
            error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot map a pool's memfd: %s", strerror(errno));
        if (*descriptor < 0)
            close(file);
        return error;
    }
    advise_on_pool(bytes_at(base), size);
    *descriptor = file;
    return NULL;
}

static gpupool_error *host_free_addresses(struct backend *self, uint64_t base, uint64_t size)
{
    (void)self;
    munmap(bytes_at(base), size);
    return NULL;
}

static gpupool_error *host_sample(struct backend *self, struct sample *out)
{
    *out = (struct sample){.free_bytes = subtract_floor(self->properties.total_memory_bytes,
                                                        host_of(self)->created_bytes)};
    return NULL;
}

static gpupool_error *host_create(struct backend *self, enum heap_kind heap, uint64_t size,
                                  uint64_t *out_handle)
{
    (void)heap;
    host_of(self)->created_bytes += size;
    *out_handle = 0;
    return NULL;
}

static gpupool_error *host_release(struct backend *self, enum heap_kind heap, uint64_t size,
                                   uint64_t handle)
{
    (void)heap;
    (void)handle;
    SUBTRACT(host_of(self)->created_bytes, size);
    return NULL;
}

static gpupool_error *host_map(struct backend *self, struct backend_interval where, uint64_t handle)
{
    (void)self;
    (void)where;
    (void)handle;
    return NULL;
}

static gpupool_error *drop_pages(struct backend *self, struct backend_interval where)
{
    INVARIANT(!where.is_dedicated && where.address % host_of(self)->page_bytes == 0);
    /* Only the first takes a memfd's pages out of the file. */
    int advice = self->can_keep[HEAP_DEVICE] ? MADV_REMOVE : MADV_DONTNEED;
    for (uint64_t done = 0; done < where.size; done += DROP_AT_ONCE_BYTES)
        if (madvise(bytes_at(where.address + done), min_u64(where.size - done, DROP_AT_ONCE_BYTES),
                    advice) != 0)
            return error_new(STATUS_INTERNAL, "cannot drop host pages: %s", strerror(errno));
    return NULL;
}

static bool is_all_resident(struct backend_interval where, uint64_t page_bytes)
{
    unsigned char states[PAGES_AT_ONCE];
    if (mincore(bytes_at(where.address), where.size, states) != 0)
        return false;
    for (size_t i = 0; i < where.size / page_bytes; i++)
        if (!(states[i] & 1))
            return false;
    return true;
}

static bool is_zero(const char *bytes, size_t size)
{
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0;
}

/* A page that was only read counts as resident too, and would cost RAM once zeros were written. */
static void zero_written_pages(struct backend_interval where, uint64_t page_bytes)
{
    char *written[PAGES_AT_ONCE];
    size_t count = 0;
    for (uint64_t done = 0; done < where.size; done += page_bytes)
        if (!is_zero(bytes_at(where.address + done), page_bytes))
            written[count++] = bytes_at(where.address + done);
#ifdef __SSE2__
    /* These stores go round the cache, which is faster than memset and evicts nothing. */
    for (size_t i = 0; i < count; i++)
        for (size_t done = 0; done < page_bytes; done += sizeof(__m128i))
            _mm_stream_si128((void *)(written[i] + done), _mm_setzero_si128());
    _mm_sfence();
#else
    for (size_t i = 0; i < count; i++)
        memset(written[i], 0, page_bytes);
#endif
}

/* A page that is not resident may be in swap, so it must be dropped and cannot be skipped. */
static gpupool_error *zero_pages(struct backend *self, uint64_t start, uint64_t end)
{
    uint64_t page_bytes = host_of(self)->page_bytes, step = PAGES_AT_ONCE * page_bytes;
    for (; start < end; start += step) {
        struct backend_interval pages = {.address = start, .size = min_u64(end - start, step)};
        if (is_all_resident(pages, page_bytes))
            zero_written_pages(pages, page_bytes);
        else
            TRY(drop_pages(self, pages));
    }
    return NULL;
}

static gpupool_error *host_create_dedicated(struct backend *self,
                                            struct backend_dedicated *dedicated)
{
    TRY(memfd_create_dedicated(self, dedicated));
    host_of(self)->created_bytes += dedicated->where.size;
    return NULL;
}

static gpupool_error *host_import_dedicated(struct backend *self,
                                            struct backend_dedicated *dedicated, int descriptor,
                                            uint64_t used_bytes)
{
    TRY(memfd_import_dedicated(self, dedicated, descriptor, used_bytes));
    if (!dedicated->is_wrapped)
        host_of(self)->created_bytes += dedicated->where.size;
    return NULL;
}

static gpupool_error *host_release_dedicated(struct backend *self,
                                             struct backend_dedicated dedicated)
{
    if (!dedicated.is_wrapped)
        SUBTRACT(host_of(self)->created_bytes, dedicated.where.size);
    return memfd_release_dedicated(self, dedicated);
}

static gpupool_error *host_write(struct backend *self, const struct backend_interval *targets,
                                 size_t count, struct iov_reader *source)
{
    (void)self;
    for (size_t i = 0; i < count; i++)
        iov_reader_read(source, bytes_at(targets[i].address), targets[i].size);
    return NULL;
}

static gpupool_error *host_read(struct backend *self, void *target,
                                const struct backend_interval *sources, size_t count)
{
    (void)self;
    for (size_t i = 0; i < count; i++)
        target = mempcpy(target, bytes_at(sources[i].address), sources[i].size);
    return NULL;
}

static gpupool_error *host_fill(struct backend *self, const struct backend_interval *targets,
                                size_t count, uint8_t value)
{
    struct host *host = host_of(self);
    for (size_t i = 0; i < count; i++) {
        uint64_t start = targets[i].address, end = start + targets[i].size;
        /* Dropping shared pages would not zero them. */
        if (value == 0 && !targets[i].is_dedicated &&
            targets[i].size >= ZERO_BY_PAGES_FROM_BYTES + 2 * host->page_bytes) {
            uint64_t first = round_up(start, host->page_bytes);
            uint64_t last = round_down(end, host->page_bytes);
            TRY(zero_pages(self, first, last));
            memset(bytes_at(start), 0, first - start);
            start = last;
        }
        memset(bytes_at(start), value, end - start);
    }
    return NULL;
}

static gpupool_error *host_copy(struct backend *self, struct backend_interval target,
                                struct backend_interval source)
{
    (void)self;
    memcpy(bytes_at(target.address), bytes_at(source.address), source.size);
    return NULL;
}

static void host_close(struct backend *self)
{
    free(host_of(self));
}

static const struct backend_ops host_ops = {
    .reserve_addresses = host_reserve_addresses,
    .free_addresses = host_free_addresses,
    .sample = host_sample,
    .create = host_create,
    .release = host_release,
    .map = host_map,
    .unmap = drop_pages,
    .create_dedicated = host_create_dedicated,
    .import_dedicated = host_import_dedicated,
    .export_dedicated = memfd_export_dedicated,
    .release_dedicated = host_release_dedicated,
    .make_keepable = host_make_keepable,
    .back_addresses = host_back_addresses,
    .write = host_write,
    .read = host_read,
    .fill = host_fill,
    .copy = host_copy,
    .close = host_close,
};

gpupool_error *host_backend_open(uint64_t size_bytes, const char *identity, struct backend **out)
{
    struct host *host = calloc(1, sizeof *host);
    if (!host)
        return error_no_memory();
    host->page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    host->backend = (struct backend){
        .ops = &host_ops,
        .properties = {.kind = DEVICE_KIND_CPU,
                       .name = "Host memory",
                       .total_memory_bytes = size_bytes},
        .granule_bytes = GRANULE_BYTES,
        .has_heap[HEAP_DEVICE] = true,
        .can_map[HEAP_DEVICE] = true,
        .creates_zeroed = true,
        .is_host_memory = true,
    };

    uint8_t digest[SHA256_DIGEST_LENGTH];
    sha256(identity, strlen(identity), digest);
    format_uuid(host->backend.properties.uuid, sizeof host->backend.properties.uuid, "CPU-",
                digest);
    *out = &host->backend;
    return NULL;
}

uint64_t host_backend_default_bytes(void)
{
    uint64_t limit = min_u64(uv_get_total_memory(), cgroup_memory_limit());
    return max_u64(round_down(limit / 2, GRANULE_BYTES), GRANULE_BYTES);
}
