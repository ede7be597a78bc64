#include "server/backend/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

gpupool_error *descriptor_check_spare(int descriptor)
{
    /* A new descriptor is the lowest that is free, so its number tells how many are taken. */
    struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
    (void)getrlimit(RLIMIT_NOFILE, &files);
    if (descriptor >= 0 && (uint64_t)descriptor < files.rlim_cur / 4 * 3)
        return NULL;
    return error_new(STATUS_LIMIT_EXCEEDED,
                     "the daemon has too few of its %" PRIu64
                     " descriptors left; map fewer and larger blocks, or raise its ulimit -n",
                     (uint64_t)files.rlim_cur);
}

static gpupool_error *map_shared(struct backend_slab *slab, int descriptor)
{
    void *base = mmap(NULL, slab->where.size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED)
        return error_new(errno == ENOMEM ? STATUS_OUT_OF_HOST_MEMORY : STATUS_INVALID_ARGUMENT,
                         "cannot map the memfd for reading and writing: %s", strerror(errno));
    /* A core dump must not hold clients' data. */
    (void)madvise(base, slab->where.size, MADV_DONTDUMP);
    slab->where.address = (uintptr_t)base;
    return NULL;
}

gpupool_error *memfd_create_slab(struct backend *self, struct backend_slab *slab)
{
    (void)self;
    int descriptor = memfd_create("gpupool", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    gpupool_error *error = descriptor_check_spare(descriptor);
    /* Whoever could shrink it could make the daemon fault. */
    if (!error && (ftruncate(descriptor, (off_t)slab->where.size) != 0 ||
                   fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0))
        error = error_new(STATUS_INTERNAL, "cannot size a memfd: %s", strerror(errno));
    if (!error)
        error = map_shared(slab, descriptor);
    if (error && descriptor >= 0)
        close(descriptor);
    slab->handle = (uint64_t)descriptor;
    return error;
}

gpupool_error *memfd_import_slab(struct backend *self, struct backend_slab *slab, int descriptor,
                                 uint64_t used_bytes)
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
    slab->handle = IMPORTED_MEMFD;
    return map_shared(slab, descriptor);
}

gpupool_error *memfd_export_slab(struct backend *self, struct backend_slab slab, int *out)
{
    (void)self;
    *out = fcntl((int)slab.handle, F_DUPFD_CLOEXEC, 0);
    return *out < 0 ? descriptor_check_spare(*out) : NULL;
}

gpupool_error *memfd_release_slab(struct backend *self, struct backend_slab slab)
{
    (void)self;
    munmap((void *)(uintptr_t)slab.where.address, slab.where.size);
    if (slab.handle != IMPORTED_MEMFD)
        close((int)slab.handle);
    return NULL;
}
