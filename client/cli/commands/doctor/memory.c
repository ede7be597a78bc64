#include "client/cli/commands/doctor/memory.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/commands/doctor/driver.h"
#include "client/cli/commands/doctor/parent_lease.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/or_exit.h"
#include "common/random.h"
#include "common/units.h"

#define BLOCK_BYTES (2 * MIB)
#define TRIAL_BYTES (32 * MIB)

struct trial {
    struct findings *findings;
    gpupool_client *client;
    const gpupool_device_info *device;
    const char *tenant; /* For whom the server takes this process. */
    bool can_map;

    gpupool_lease *lease;
    void *block; /* The latest, which the next step goes on to use. */
    uint64_t expected[BLOCK_BYTES / sizeof(uint64_t)], found[BLOCK_BYTES / sizeof(uint64_t)];
};

/* The bytes are new each time, so that those which an earlier step left cannot pass for them. */
static void expect_new_bytes(struct trial *trial)
{
    uint64_t start = random_u64(), step = random_u64() | 1;
    for (size_t i = 0; i < COUNT_OF(trial->expected); i++)
        trial->expected[i] = start + i * step;
}

static gpupool_error *compare(const struct trial *trial, const char *what)
{
    const uint8_t *expected = (const uint8_t *)trial->expected;
    const uint8_t *found = (const uint8_t *)trial->found;
    for (size_t at = 0; at < BLOCK_BYTES; at++)
        if (found[at] != expected[at])
            return error_new(STATUS_INTERNAL, "%s has wrong bytes, the first at offset %zu", what,
                             at);
    return NULL;
}

static gpupool_error *compare_by_server(struct trial *trial, const void *block, const char *what)
{
    TRY(gpupool_read(trial->client, trial->found, block, BLOCK_BYTES));
    return compare(trial, what);
}

static gpupool_error *compare_by_mapping(struct trial *trial, const void *block, const char *what)
{
    gpupool_pointer_info mapped = {.struct_size = sizeof mapped};
    TRY(gpupool_get_pointer_info(trial->client, block, &mapped));
    if (mapped.host_address)
        memcpy(trial->found, mapped.host_address, BLOCK_BYTES);
    else
        TRY(copy_with_driver(&mapped, FROM_GPU, trial->found));
    return compare(trial, what);
}

static gpupool_error *write_by_server(struct trial *trial, void *block)
{
    expect_new_bytes(trial);
    return gpupool_write(trial->client, block, trial->expected, BLOCK_BYTES);
}

static gpupool_error *write_by_mapping(struct trial *trial, void *block)
{
    gpupool_pointer_info mapped = {.struct_size = sizeof mapped};
    TRY(gpupool_get_pointer_info(trial->client, block, &mapped));
    expect_new_bytes(trial);
    if (!mapped.host_address)
        return copy_with_driver(&mapped, TO_GPU, trial->expected);
    memcpy(mapped.host_address, trial->expected, BLOCK_BYTES);
    return NULL;
}

static gpupool_error *allocate(struct trial *trial, gpupool_heap heap, bool is_mapped, void **out)
{
    gpupool_alloc_options options = {
        .struct_size = sizeof options, .heap = heap, .mapped = is_mapped};
    return gpupool_alloc(trial->lease, BLOCK_BYTES, &options, out);
}

/* ---- Room ---- */

/* Unlike the allowance, it leaves out what evicting the tenant's names would add. */
static uint64_t spare_quota(const struct trial *trial)
{
    for (size_t i = 0; i < trial->device->tenant_count; i++) {
        const gpupool_tenant_info *tenant = trial->device->tenants[i];
        if (strcmp(tenant->tenant, trial->tenant) == 0)
            return subtract_floor(tenant->quota_bytes, tenant->used_bytes);
    }
    return UINT64_MAX;
}

/* The doctor does not ask for what would be refused, since a refusal stays in the daemon's events
 * and could set off an alert. Nor does it count evictable names as room: a check must not cost
 * anyone a loaded model. */
static gpupool_error *require_room(const struct trial *trial)
{
    const gpupool_memory_stats *stats = trial->device->stats;
    uint64_t quota = spare_quota(trial);
    if (stats->reservable_bytes < TRIAL_BYTES + stats->evictable_bytes)
        return error_new(STATUS_OUT_OF_MEMORY, "not tried, since under %s is free to reserve",
                         format_size(TRIAL_BYTES).text);
    if (quota < TRIAL_BYTES + BLOCK_BYTES)
        return error_new(STATUS_QUOTA_EXCEEDED, "not tried, since only %s of the quota is left",
                         format_size(quota).text);
    return NULL;
}

/* Whether a mapped block fits the heap, likewise without a refusal or an eviction. */
static bool has_mappable(const struct trial *trial, gpupool_heap heap)
{
    const gpupool_device_info *device = trial->device;
    for (size_t i = 0; i < device->heap_count; i++) {
        const gpupool_heap_stats *stats = device->heaps[i];
        if (stats->heap == heap)
            return stats->largest_mappable_bytes >= BLOCK_BYTES &&
                   spare_quota(trial) >= BLOCK_BYTES &&
                   stats->total_bytes >= stats->active_bytes + TRIAL_BYTES;
    }
    return false;
}

/* ---- The steps ---- */

static gpupool_error *acquire(struct trial *trial, uint64_t reserve_bytes, gpupool_lease **out)
{
    gpupool_lease_options options = {.struct_size = sizeof options,
                                     .labels = &(gpupool_label){"command", "doctor"},
                                     .label_count = 1,
                                     .reserve_bytes = reserve_bytes};
    return gpupool_lease_acquire(trial->client, trial->device->device, &options, out);
}

static gpupool_error *try_allocation(struct trial *trial)
{
    /* The job may have used up its reservation unseen. The blocks of a child lease then come from
     * outside it, and could evict a name. */
    bool is_child = parent_lease_room(trial->client, trial->device) >= TRIAL_BYTES &&
                    trial->device->stats->evictable_bytes == 0;
    if (!is_child)
        TRY(require_room(trial));
    TRY(acquire(trial, is_child ? 0 : TRIAL_BYTES, &trial->lease));
    TRY(allocate(trial, GPUPOOL_HEAP_DEVICE, false, &trial->block));
    memset(trial->expected, 0, BLOCK_BYTES);
    return compare_by_server(trial, trial->block, "new memory, which should be zero,");
}

static gpupool_error *try_copy(struct trial *trial)
{
    void *copy = NULL;
    TRY(write_by_server(trial, trial->block));
    TRY(compare_by_server(trial, trial->block, "what was written and read back"));
    TRY(allocate(trial, GPUPOOL_HEAP_DEVICE, false, &copy));
    TRY(gpupool_copy(trial->client, copy, trial->block, BLOCK_BYTES));
    return compare_by_server(trial, copy, "a copy within the device");
}

static gpupool_error *try_mapping(struct trial *trial, gpupool_heap heap)
{
    void *block = NULL;
    TRY(allocate(trial, heap, true, &block));
    trial->block = block;
    TRY(write_by_server(trial, block));
    TRY(compare_by_mapping(trial, block, "the mapping, after the server wrote,"));
    TRY(write_by_mapping(trial, block));
    return compare_by_server(trial, block, "the server's view, after this process wrote,");
}

static gpupool_error *compare_as_reader(struct trial *trial, gpupool_lease *reader,
                                        const char *name)
{
    gpupool_open_options options = {.struct_size = sizeof options, .mapped = trial->can_map};
    gpupool_contents *contents = NULL;
    TRY(gpupool_name_open(reader, name, &options, &contents));
    void *block = contents->count == 1 ? contents->pointers[0] : NULL;
    gpupool_contents_free(contents);
    if (!block)
        return error_new(STATUS_INTERNAL, "the name does not have the block that was sealed");

    gpupool_error *refusal = gpupool_fill(trial->client, block, 0, BLOCK_BYTES);
    if (!refusal)
        return error_new(STATUS_INTERNAL, "sealed memory could be written");
    if (!error_is(refusal, STATUS_SEALED))
        return refusal;
    error_free(refusal);
    if (trial->can_map)
        return compare_by_mapping(trial, block, "sealed memory");
    return compare_by_server(trial, block, "sealed memory");
}

static gpupool_error *seal_and_read(struct trial *trial, const char *name)
{
    INVARIANT(trial->lease && trial->block);
    /* With the shortest linger, the name ends with its holders. */
    gpupool_seal_options options = {.struct_size = sizeof options, .linger_ms = 1};
    gpupool_lease *reader = NULL;
    TRY(write_by_server(trial, trial->block));
    TRY(gpupool_name_seal(trial->lease, name, &trial->block, 1, &options));
    gpupool_error *error = acquire(trial, 0, &reader);
    if (!error)
        error = compare_as_reader(trial, reader, name);
    error =
        error_first(error, gpupool_name_delete(trial->client, trial->device->device, name, NULL));
    return error_first(error, gpupool_lease_release(reader));
}

static gpupool_error *try_seal(struct trial *trial)
{
    gpupool_open_options options = {.struct_size = sizeof options, .mode = GPUPOOL_OPEN_CREATE};
    gpupool_contents *contents = NULL;
    char name[48];
    (void)snprintf(name, sizeof name, "gpupool-doctor-%016" PRIx64, random_u64());
    TRY(gpupool_name_open(trial->lease, name, &options, &contents));
    gpupool_contents_free(contents);
    return seal_and_read(trial, name);
}

/* The pinned heap is mapped and sealed through other calls of the driver than the device heap. */
static gpupool_error *try_pinned(struct trial *trial)
{
    TRY(try_mapping(trial, GPUPOOL_HEAP_PINNED));
    return try_seal(trial);
}

/* ---- The order of the steps ---- */

/* Adds the step's finding: the error, which it frees, or else what the step has proved. Gives false
 * if there is no use in going on. */
static bool report_step(struct trial *trial, const char *check, gpupool_error *error,
                        const char *proof)
{
    bool goes_on = !is_interrupted() && !error_is_transport(error) &&
                   !error_is(error, STATUS_LEASE_LOST) && !error_is(error, STATUS_DEVICE_FAILED);
    if (error)
        add_error_finding(trial->findings, check, error);
    else
        add_finding(trial->findings, check, RESULT_OK, NULL, "%s", proof);
    return goes_on;
}

static bool check_mapping(struct trial *trial)
{
    gpupool_error *error = try_mapping(trial, GPUPOOL_HEAP_DEVICE);
    trial->can_map = error == NULL;
    return report_step(trial, "mapping", error,
                       "this process and the server see each other's writes");
}

static void run_steps(struct trial *trial)
{
    gpupool_error *error = try_allocation(trial);
    if (!report_step(trial, "allocation", error, "new memory is zero") || !trial->block)
        return;
    if (!report_step(trial, "copy", try_copy(trial),
                     "to, within and from the device, byte for byte"))
        return;
    if (trial->can_map && !check_mapping(trial))
        return;
    if (!report_step(trial, "seal", try_seal(trial),
                     "another lease reads the same bytes, and cannot write"))
        return;
    if (trial->can_map && has_mappable(trial, GPUPOOL_HEAP_PINNED))
        report_step(trial, "pinned", try_pinned(trial), "mapped and sealed likewise");
}

void check_memory(struct findings *findings, gpupool_client *client,
                  const gpupool_server_info *server, const gpupool_device_info *device,
                  bool can_map)
{
    /* It is too large for the stack, so it is not set by one assignment. */
    struct trial *trial = or_exit(calloc(1, sizeof *trial));
    trial->findings = findings;
    trial->client = client;
    trial->device = device;
    trial->tenant = server->tenant;
    trial->can_map = can_map;
    run_steps(trial);
    gpupool_error *error = gpupool_lease_release(trial->lease);
    if (error)
        add_error_finding(findings, "release", error);
    free(trial);
}
