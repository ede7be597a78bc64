#include "server/daemon/devices.h"

#include <string.h>

#include "common/service/log.h"
#include "common/units.h"
#include "server/daemon/inheritance.h"
#include "server/daemon/simulation.h"
#include "server/node/lifecycle.h"

/* Tiny entries would otherwise take more of the host's memory than of the device's. */
enum { INDEX_PART_OF_MEMORY = 8 };

static gpupool_error *open_host_backend(const struct daemon *daemon, struct backend **out)
{
    const struct options *options = &daemon->options;
    if (options->host_memory_bytes > daemon->memory_bytes)
        log_warning(
            "--host-memory is %s, but the daemon can have only %s of RAM; it will be killed "
            "if clients write more than that",
            format_size(options->host_memory_bytes).text, format_size(daemon->memory_bytes).text);
    char identity[sizeof options->node_name + ADDRESS_BYTES];
    (void)snprintf(identity, sizeof identity, "%s\n%s", options->node_name,
                   daemon->listeners.items[0].address.text);
    return host_backend_open(options->host_memory_bytes, identity, out);
}

static gpupool_error *open_backends(const struct daemon *daemon, struct backend *out[MAX_DEVICES],
                                    size_t *out_count)
{
    enum backend_choice choice = daemon->options.backend;
    if (daemon->options.simulate[0]) {
        TRY(simulation_start(&daemon->options));
        choice = BACKEND_CUDA;
    }
    if (choice == BACKEND_HOST) {
        log_info("using the host backend, as asked");
    } else {
        gpupool_error *error = cuda_backends_open(out, out_count);
        if (!error)
            log_info("using the cuda backend");
        if (choice == BACKEND_CUDA || !error_is(error, STATUS_NOT_FOUND))
            return error;
        log_info("using the host backend, since there is no GPU (%s)", error->message);
        error_free(error);
    }
    TRY(open_host_backend(daemon, &out[0]));
    *out_count = 1;
    return NULL;
}

/* A daemon starts with a GPU that is unavailable, but not with a host device that is. */
static gpupool_error *report_device(struct device *device)
{
    const struct properties *properties = &device->backend->properties;
    struct counters counters;
    gpupool_error *error = NULL;
    device_read_counters(device, &counters);
    const char *failure = device_enter(device)->failure;
    if (*failure && properties->kind == DEVICE_KIND_CPU)
        error = error_new(STATUS_DEVICE_FAILED, "%s", failure);
    else if (*failure)
        log_error("device %u (%s) is unavailable: %s", device->config.index, properties->name,
                  failure);
    else
        log_info("device %u: %s, %s, %s of %s available", device->config.index, properties->name,
                 properties->uuid, format_size(counters.available_bytes).text,
                 format_size(counters.heaps[HEAP_DEVICE].total_bytes).text);
    device_leave(device);
    return error;
}

static struct device_config config_of(const struct daemon *daemon, const struct backend *backend,
                                      size_t index, size_t count)
{
    struct device_config config = {.index = (uint32_t)index,
                                   .id_slot = (uint32_t)index,
                                   .tokens = &access_guests(daemon->access)->store,
                                   .cache_bytes = daemon->options.cache_bytes,
                                   .cache_index_bytes =
                                       daemon->memory_bytes / INDEX_PART_OF_MEMORY / count,
                                   .idle_trim = daemon->options.idle_trim};
    memcpy(config.heap_bytes, daemon->options.heap_bytes, sizeof config.heap_bytes);
    if (backend->properties.kind == DEVICE_KIND_CUDA)
        config.headroom_bytes = daemon->options.headroom_bytes;
    else
        config.heap_bytes[HEAP_DEVICE] = 0;
    return config;
}

/* Takes the backends, whatever the result. It changes nothing in the vault. */
static gpupool_error *add_devices(struct daemon *daemon, struct inheritance *inheritance,
                                  struct backend **backends, size_t count)
{
    struct device_config configs[MAX_DEVICES];
    for (size_t i = 0; i < count; i++)
        configs[i] = config_of(daemon, backends[i], i, count);
    gpupool_error *error = inheritance_share_out(inheritance, daemon, backends, configs, count);
    for (size_t i = 0; i < count; i++) {
        struct device *device = NULL;
        if (error) {
            backends[i]->ops->close(backends[i]);
            continue;
        }
        struct device_past *past = inheritance_past_of(inheritance, i);
        error = device_open(backends[i], &configs[i], past, &device);
        if (!error)
            node_add_device(&daemon->node, device);
        else if (past)
            error = inheritance_refuse(daemon, error_wrap(error, "device %zu", i));
    }
    return error;
}

static gpupool_error *open_all(struct daemon *daemon, struct inheritance *inheritance)
{
    struct node *node = &daemon->node;
    struct backend *backends[MAX_DEVICES];
    size_t count = 0;
    TRY(inheritance_open(inheritance, daemon));
    TRY(open_backends(daemon, backends, &count));
    TRY(add_devices(daemon, inheritance, backends, count));
    TRY(inheritance_accept(inheritance, daemon));
    for (size_t i = 0; i < node->device_count; i++) {
        TRY(device_start(node->devices[i]));
        TRY(report_device(node->devices[i]));
    }
    return NULL;
}

gpupool_error *daemon_open_devices(struct daemon *daemon)
{
    struct inheritance inheritance = {0};
    gpupool_error *error = open_all(daemon, &inheritance);
    inheritance_close(&inheritance);
    return error;
}
