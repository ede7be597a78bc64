#include "server/backend/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

static gpupool_error *no_descriptor(void)
{
    return error_new(STATUS_LIMIT_EXCEEDED,
                     "the daemon cannot open more descriptors: %s; raise its ulimit -n",
                     strerror(errno));
}

gpupool_error *memfd_map(int descriptor, uint64_t size, uint64_t *out_address)
{
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED)
        return error_new(errno == ENOMEM ? STATUS_OUT_OF_HOST_MEMORY : STATUS_INVALID_ARGUMENT,
                         "cannot map the memfd for reading and writing: %s", strerror(errno));
    /* A core dump must not hold clients' data. */
    (void)madvise(base, size, MADV_DONTDUMP);
    *out_address = (uintptr_t)base;
    return NULL;
}

static gpupool_error *fix_size(int descriptor, uint64_t size)
{
    /* Whoever could shrink it could make the daemon fault. */
    if (ftruncate(descriptor, (off_t)size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return NULL;
    if (errno == EFBIG)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "a memfd cannot be larger than the daemon's ulimit -f");
    return error_new(STATUS_INTERNAL, "cannot size a memfd: %s", strerror(errno));
}

gpupool_error *memfd_create_sealed(uint64_t size, int *out)
{
    int descriptor = memfd_create("gpupool", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0)
        return no_descriptor();
    gpupool_error *error = fix_size(descriptor, size);
    if (error)
        close(descriptor);
    else
        *out = descriptor;
    return error;
}

gpupool_error *memfd_create_dedicated(struct backend *self, struct backend_dedicated *dedicated)
{
    (void)self;
    int descriptor = -1;
    TRY(memfd_create_sealed(dedicated->where.size, &descriptor));
    gpupool_error *error = memfd_map(descriptor, dedicated->where.size, &dedicated->where.address);
    if (error)
        close(descriptor);
    dedicated->handle = (uint64_t)descriptor;
    return error;
}

gpupool_error *memfd_import_dedicated(struct backend *self, struct backend_dedicated *dedicated,
                                      int descriptor, uint64_t used_bytes)
{
    (void)self;
    struct stat file;
    struct statfs system;
    int seals = fcntl(descriptor, F_GET_SEALS);
    /* A hole in one of huge pages faults if the system has none left. */
    if (seals < 0 || fstatfs(descriptor, &system) != 0 || system.f_type != TMPFS_MAGIC ||
        fstat(descriptor, &file) != 0)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the descriptor is not a memfd of ordinary pages");
    if (!(seals & F_SEAL_SHRINK))
        return error_new(
            STATUS_INVALID_ARGUMENT,
            "the memfd could shrink; make it with MFD_ALLOW_SEALING and add F_SEAL_SHRINK");
    if ((uint64_t)file.st_size < used_bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "the memfd has %" PRIu64 " bytes, not %" PRIu64,
                         (uint64_t)file.st_size, used_bytes);
    dedicated->handle = IMPORTED_MEMFD;
    return memfd_map(descriptor, dedicated->where.size, &dedicated->where.address);
}

gpupool_error *memfd_export_dedicated(struct backend *self, struct backend_dedicated dedicated,
                                      int *out)
{
    INVARIANT(dedicated.handle != IMPORTED_MEMFD);
    (void)self;
    *out = fcntl((int)dedicated.handle, F_DUPFD_CLOEXEC, 0);
    if (*out < 0)
        return no_descriptor();
    return NULL;
}

gpupool_error *memfd_release_dedicated(struct backend *self, struct backend_dedicated dedicated)
{
    (void)self;
    munmap((void *)(uintptr_t)dedicated.where.address, dedicated.where.size);
    if (dedicated.handle != IMPORTED_MEMFD)
        close((int)dedicated.handle);
    return NULL;
}
