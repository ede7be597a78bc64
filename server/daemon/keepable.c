#include "server/daemon/keepable.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/service/log.h"
#include "common/units.h"
#include "server/daemon/ulimits.h"
#include "server/device/descriptors.h"

#define GPU_NODE_PREFIX "/dev/nvidia"
enum { MAX_GPU_NODES = 255 };

/* Each extent of a GPU has a descriptor. One for each granule is always enough, and a quarter of
 * that is if all extents are large. With a third, a ninth of the memory may be in small ones. */
enum { MOST_GRANULES_FOR_AN_EXTENT = 3 };

static size_t granules_of(const struct backend *backend, const struct device_config *config)
{
    if (backend->is_host_memory)
        return 0;
    uint64_t bytes = device_heap_bytes(backend, config, HEAP_DEVICE) +
                     device_heap_bytes(backend, config, HEAP_PINNED);
    return bytes / backend->granule_bytes;
}

/* The simulated driver has two of its own for each extent. */
static size_t descriptors_of_an_extent(const struct daemon *daemon)
{
    return daemon->options.simulate[0] ? 3 : 1;
}

/* A quarter of the limit is left for connections and mappings. */
static size_t limit_for(const struct daemon *daemon, size_t extents)
{
    size_t descriptors = extents * descriptors_of_an_extent(daemon);
    return descriptors + (descriptors + 2) / 3;
}

static size_t most_extents(const struct daemon *daemon)
{
    return ulimits_descriptors() * 3 / 4 / descriptors_of_an_extent(daemon);
}

void keepable_count(struct daemon *daemon, const struct backend *backend,
                    const struct device_config *config)
{
    daemon->all_granules += granules_of(backend, config);
}

gpupool_error *keepable_prepare(struct daemon *daemon, struct backend *backend,
                                const struct device_config *config)
{
    size_t granules = daemon->kept_granules + granules_of(backend, config);
    if (ulimits_descriptors() < limit_for(daemon, granules / MOST_GRANULES_FOR_AN_EXTENT))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the daemon's ulimit -n is %zu, and would have to be at least %zu",
                         ulimits_descriptors(),
                         limit_for(daemon, daemon->all_granules / MOST_GRANULES_FOR_AN_EXTENT));
    TRY(backend_prepare_keeping(backend));
    if (daemon->options.requires_keeping && device_heap_bytes(backend, config, HEAP_PINNED) &&
        !backend->can_keep[HEAP_PINNED])
        return error_new(STATUS_UNSUPPORTED,
                         "the driver cannot pin shared memory; set --pinned-memory 0");
    daemon->kept_granules = granules;
    return NULL;
}

bool keepable_set_descriptors_aside(struct daemon *daemon)
{
    size_t granules = daemon->kept_granules, extents = min_u64(granules, most_extents(daemon));
    /* So many small extents, and large ones for all the other granules, make just that number. */
    size_t small_extents =
        subtract_floor(LARGE_EXTENT_GRANULES * extents, granules) / (LARGE_EXTENT_GRANULES - 1);
    daemon->extent_descriptors = extents * descriptors_of_an_extent(daemon);
    descriptors_set_aside(daemon->extent_descriptors, small_extents);
    if (small_extents == granules)
        return true;
    log_warning("so that the vault can keep it all, only %zu%% of the GPUs' memory may be in "
                "small extents; a ulimit -n of %zu would lift that limit",
                100 * small_extents / granules, limit_for(daemon, granules));
    return false;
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
