#include "server/daemon/keepable.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/units.h"
#include "server/daemon/ulimits.h"

#define GPU_NODE_PREFIX "/dev/nvidia"
enum { MAX_GPU_NODES = 255 };

/* Each extent of a GPU has a descriptor, and at worst each is of one granule. */
static size_t descriptors_needed(const struct backend *backend, const struct device_config *config)
{
    if (backend->is_host_memory)
        return 0;
    uint64_t bytes = device_heap_bytes(backend, config, HEAP_DEVICE) +
                     device_heap_bytes(backend, config, HEAP_PINNED);
    return bytes / backend->granule_bytes;
}

gpupool_error *keepable_prepare(struct daemon *daemon, struct backend *backend,
                                const struct device_config *config)
{
    /* A quarter is left for connections and mappings. */
    size_t total = daemon->extent_descriptors + descriptors_needed(backend, config);
    size_t least_limit = total + (total + 2) / 3;
    if (ulimits_descriptors() < least_limit)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the daemon's ulimit -n is %zu, and would have to be at least %zu",
                         ulimits_descriptors(), least_limit);
    TRY(backend_prepare_keeping(backend));
    daemon->extent_descriptors = total;
    return NULL;
}

static void find_open_gpus(bool out_is_open[MAX_GPU_NODES])
{
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return;
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        char target[32] = "";
        uint64_t number;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 &&
            strncmp(target, GPU_NODE_PREFIX, strlen(GPU_NODE_PREFIX)) == 0 &&
            parse_u64(target + strlen(GPU_NODE_PREFIX), &number) && number < MAX_GPU_NODES)
            out_is_open[number] = true;
    }
    closedir(folder);
}

/* Each is opened anew, since a copy of the driver's own descriptor would keep all that goes with
 * that. */
gpupool_error *keepable_pin_gpus(struct deposits *deposits)
{
    bool is_open[MAX_GPU_NODES] = {false};
    find_open_gpus(is_open);
    for (int number = 0; number < MAX_GPU_NODES; number++) {
        char path[32];
        (void)snprintf(path, sizeof path, GPU_NODE_PREFIX "%d", number);
        int descriptor = is_open[number] ? open(path, O_RDWR | O_CLOEXEC) : -1;
        if (descriptor < 0)
            continue;
        gpupool_error *error = deposits_put(deposits, DEPOSIT_PLAIN, descriptor, &(uint64_t){0});
        if (error) {
            close(descriptor);
            return error;
        }
    }
    return NULL;
}
