#include "tests/sim/driver.h"

#include "tests/sim/process.h"
#include "tests/sim/survivors.h"

struct driver driver;

/* Static, so that the driver's calls use up none of the product's mallocs. */
static gpupool_error full = {STATUS_OUT_OF_MEMORY, "the driver is out of memory"};
static gpupool_error lost = {STATUS_DEVICE_FAILED, "the GPU has fallen off the bus"};
static gpupool_error refused;

static gpupool_error *maybe_fail(gpupool_error *error)
{
    thread_yield();
    if (driver.is_lost)
        return &lost;
    if (!fault_strikes(FAULT_DRIVER))
        return NULL;
    driver.is_lost = one_in(driver.loss_odds);
    if (driver.is_lost)
        return &lost;
    /* A restore may have changed its status. */
    refused = (gpupool_error){STATUS_INTERNAL, "the driver refused"};
    return error;
}

static gpupool_error *full_or_refused(void)
{
    return faults[FAULT_DRIVER].calls % 4 ? &full : &refused;
}

/* A GPU that refuses what the vault has kept has lost it. The host never does. */
static gpupool_error *maybe_fail_to_take(const struct extent *extent)
{
    if (!world.is_restoring)
        return maybe_fail(&refused);
    gpupool_error *error = maybe_fail(world.is_host || one_in(2) ? &full : &refused);
    if (error == &refused)
        survivors_note_refusal(extent->served_at);
    return error;
}

/* For a call whose failure leaves memory that can never be used again. */
static gpupool_error *maybe_fail_for_good(void)
{
    gpupool_error *error = maybe_fail(&refused);
    if (error)
        driver.has_unusable_memory = true;
    return error;
}

static bool is_on_device(enum heap_kind heap)
{
    return heap == HEAP_DEVICE || heap == HEAP_MANAGED;
}

uint64_t driver_free_bytes(void)
{
    return world.device_bytes - driver.others_bytes - driver.held_bytes[HEAP_DEVICE] -
           driver.held_bytes[HEAP_MANAGED];
}

void driver_set_others(uint64_t bytes)
{
    driver.others_grown_bytes += subtract_floor(bytes, driver.others_bytes);
    driver.others_bytes = bytes;
}

uint64_t driver_mapped_bytes(uint64_t base)
{
    return region_at(base)->mapped_bytes;
}

static struct extent *extent_of(uint64_t handle)
{
    struct extent *extent = (struct extent *)(uintptr_t)handle;
    EXPECT(extent->has_handle);
    return extent;
}

static uint64_t take_handle(struct extent *extent, bool is_import)
{
    EXPECT(extent && !extent->has_handle);
    extent->has_handle = true;
    extent->was_imported = is_import;
    extent->was_mapped = false;
    return (uintptr_t)extent;
}

static void drop_handle(struct extent *extent)
{
    extent->has_handle = false;
    extent_review(extent);
}

/* ---- Addresses, and what is free ---- */

static gpupool_error *reserve_addresses(struct backend *self, enum heap_kind heap, uint64_t size,
                                        uint64_t *out_base)
{
    EXPECT(self->has_heap[heap]);
    TRY(maybe_fail(&refused));
    *out_base = region_add(heap, size, false);
    if (!driver.pool_bases[heap])
        driver.pool_bases[heap] = *out_base;
    return NULL;
}

static gpupool_error *free_addresses(struct backend *self, uint64_t base, uint64_t size)
{
    (void)self;
    TRY(maybe_fail_for_good());
    EXPECT(region_at(base)->size == size && region_at(base)->mapped_bytes == 0);
    region_remove(region_at(base));
    return NULL;
}

static gpupool_error *back_addresses(struct backend *self, uint64_t base, uint64_t size,
                                     int *descriptor)
{
    struct region *region = region_at(base);
    EXPECT(self->is_host_memory && region->size == size && !region->mapped_bytes);
    TRY(maybe_fail(&refused));
    if (*descriptor < 0)
        *descriptor = descriptor_open(extent_add(EXTENT_POOL_FILE, HEAP_DEVICE, TIB, 0));
    region->pool_file = extent_of(take_handle(descriptor_extent(*descriptor), true));
    region->pool_file->address = base;
    EXPECT(region->pool_file->kind == EXTENT_POOL_FILE);
    return NULL;
}

static gpupool_error *sample(struct backend *self, struct sample *out)
{
    (void)self;
    gpupool_error *error = maybe_fail(&refused);
    if (error && world.is_restoring) {
        /* Until it has a sample, the daemon must take nothing for free. */
        driver.sampled_others_bytes = driver.others_bytes + driver_free_bytes();
        driver.sampled_bar1_bytes = 0;
    }
    TRY(error);
    driver.sampled_others_bytes = driver.others_bytes;
    driver.sampled_bar1_bytes = driver.others_bytes;
    driver.least_others_bytes = min_u64(driver.least_others_bytes, driver.others_bytes);
    *out = (struct sample){.free_bytes = driver_free_bytes(),
                           .bar1_free_bytes = driver.sampled_bar1_bytes};
    return NULL;
}

/* ---- Extents ---- */

static gpupool_error *make_keepable(struct backend *self)
{
    self->can_keep[HEAP_DEVICE] = true;
    self->can_keep[HEAP_PINNED] = world.can_keep_pinned;
    return NULL;
}

static gpupool_error *make_extent(enum heap_kind heap, uint64_t size, int value,
                                  uint64_t *out_handle)
{
    driver.memory_calls++;
    TRY(maybe_fail(full_or_refused()));
    if (is_on_device(heap) && size + world.slack_bytes > driver_free_bytes()) {
        tally(ON_driver_was_full);
        return &full;
    }
    *out_handle = take_handle(extent_add(EXTENT_OWN, heap, size, value), false);
    driver.created[heap]++;
    EXPECT(driver.held_bytes[heap] <= world.heap_bytes[heap]);
    return NULL;
}

static gpupool_error *create(struct backend *self, enum heap_kind heap, uint64_t size,
                             uint64_t *out_handle)
{
    EXPECT(self->is_host_memory || !self->can_keep[heap]);
    /* On the host an extent is only a charge, and its bytes are in the pool's memfd already. */
    if (world.is_restoring) {
        /* So the other processes cannot have taken its room while no daemon was charged. */
        if (is_on_device(heap))
            driver.others_bytes -= subtract_floor(size, driver_free_bytes());
        *out_handle = take_handle(extent_add(EXTENT_OWN, heap, size, 0), false);
        return NULL;
    }
    return make_extent(heap, size, self->creates_zeroed ? 0 : GARBAGE, out_handle);
}

static gpupool_error *create_keepable(struct backend *self, enum heap_kind heap, uint64_t size,
                                      uint64_t *out_handle, int *out_descriptor)
{
    EXPECT(self->can_keep[heap]);
    TRY(make_extent(heap, size, self->creates_zeroed ? 0 : GARBAGE, out_handle));
    *out_descriptor = descriptor_open(extent_of(*out_handle));
    return NULL;
}

static gpupool_error *import_extent(struct backend *self, enum heap_kind heap, uint64_t size,
                                    int descriptor, uint64_t *out_handle)
{
    struct extent *extent = descriptor_extent(descriptor);
    EXPECT(self->can_keep[heap] && extent && extent->kind == EXTENT_OWN);
    EXPECT(extent->heap == heap && extent->size == size);
    TRY(maybe_fail_to_take(extent));
    *out_handle = take_handle(extent, true);
    return NULL;
}

static gpupool_error *release(struct backend *self, enum heap_kind heap, uint64_t size,
                              uint64_t handle)
{
    (void)self;
    TRY(maybe_fail_for_good());
    struct extent *extent = extent_of(handle);
    EXPECT(extent->size == size && extent->heap == heap && !extent->address);
    drop_handle(extent);
    return NULL;
}

static gpupool_error *map(struct backend *self, struct backend_interval where, uint64_t handle)
{
    (void)self;
    struct extent *extent = extent_of(handle);
    driver.is_in_plan = true;
    gpupool_error *error = maybe_fail_to_take(extent);
    driver.is_in_plan = false;
    TRY(error);
    extent_map(extent, where);
    if (extent->was_mapped)
        tally(ON_extent_moved);
    extent->was_mapped = true;
    return NULL;
}

static gpupool_error *unmap(struct backend *self, struct backend_interval where)
{
    driver.memory_calls++;
    TRY(maybe_fail_for_good());
    if (self->is_host_memory)
        memory_store(where.address, where.size, 0);
    extent_unmap(where);
    return NULL;
}

/* ---- Dedicated memory ---- */

static void map_dedicated(struct backend_dedicated *dedicated)
{
    EXPECT(world.can_map[dedicated->where.heap]);
    dedicated->where.address = region_add(dedicated->where.heap, dedicated->where.size, true);
    extent_map(extent_of(dedicated->handle), dedicated->where);
    driver.dedicated_count++;
}

static gpupool_error *create_dedicated(struct backend *self, struct backend_dedicated *dedicated)
{
    (void)self;
    TRY(make_extent(dedicated->where.heap, dedicated->where.size, 0, &dedicated->handle));
    map_dedicated(dedicated);
    return NULL;
}

int driver_share_client_memory(enum heap_kind heap, uint64_t size, int value)
{
    struct extent *extent = extent_add(EXTENT_WRAPPED, heap, round_up(size, GRANULE), GARBAGE);
    runs_set(&extent->contents, 0, size, value);
    return descriptor_open(extent);
}

static gpupool_error *import_dedicated(struct backend *self, struct backend_dedicated *dedicated,
                                       int descriptor, uint64_t used_bytes)
{
    (void)self;
    struct extent *extent = descriptor_extent(descriptor);
    EXPECT(extent && extent->kind == (dedicated->is_wrapped ? EXTENT_WRAPPED : EXTENT_OWN));
    EXPECT_EQUAL(round_up(used_bytes, GRANULE), extent->size);
    TRY(maybe_fail_to_take(extent));
    dedicated->handle = take_handle(extent, true);
    map_dedicated(dedicated);
    return NULL;
}

static gpupool_error *export_dedicated(struct backend *self, struct backend_dedicated dedicated,
                                       int *out)
{
    (void)self;
    TRY(maybe_fail(&refused));
    struct extent *extent = extent_of(dedicated.handle);
    EXPECT(extent->address == dedicated.where.address && !extent->was_imported);
    *out = descriptor_open(extent);
    return NULL;
}

static gpupool_error *release_dedicated(struct backend *self, struct backend_dedicated dedicated)
{
    (void)self;
    gpupool_error *error = maybe_fail(&refused);
    struct extent *extent = extent_of(dedicated.handle);
    if (error && extent->kind == EXTENT_OWN && is_on_device(dedicated.where.heap))
        driver_set_others(driver.others_bytes + dedicated.where.size);
    EXPECT(extent_at(dedicated.where.address) == extent);
    extent_unmap(dedicated.where);
    drop_handle(extent);
    region_remove(region_at(dedicated.where.address));
    driver.dedicated_count--;
    return error;
}

/* ---- Moving bytes ---- */

enum { LOADS = -1, COPIES = -2 };

/* `what` is one of those, or a byte to store. */
static void move_interval(const struct backend_interval *intervals, size_t index, uint64_t offset,
                          uint64_t end, int what)
{
    uint64_t address = intervals[index].address;
    EXPECT(region_at(address)->heap == intervals[index].heap);
    EXPECT(region_at(address)->is_dedicated == intervals[index].is_dedicated);
    if (what >= 0)
        memory_store(address + offset, end - offset, what);
    for (uint64_t at = offset, next; what == COPIES && at < end; at = next) {
        struct run run = memory_load(intervals[1].address + at);
        next = min_u64(end, run.end - intervals[1].address);
        memory_store(address + at, next - at, run.value);
    }
    if (thread_current() != DEVICE_THREAD)
        transfer_on_move(index, offset, end - offset, address + offset);
}

/* Half of the bytes move, and the rest after a stall, unless the call fails there. */
static gpupool_error *move(const struct backend_interval *intervals, size_t count, int what)
{
    bool is_clear = thread_current() == DEVICE_THREAD;
    if (is_clear)
        driver.is_in_clear = true;
    else
        transfer_on_enter();
    thread_yield();
    for (size_t i = 0; i < count; i++)
        move_interval(intervals, i, 0, intervals[i].size / 2, what);
    gpupool_error *error;
    if (is_clear)
        error = maybe_fail_for_good();
    else
        error = maybe_fail(&refused);
    for (size_t i = 0; i < count && !error; i++)
        move_interval(intervals, i, intervals[i].size / 2, intervals[i].size, what);
    if (is_clear)
        driver.is_in_clear = false;
    else
        transfer_on_leave();
    return error;
}

/* The same for a piece of the cache's values, in either direction. */
static gpupool_error *move_values(const struct backend_interval *intervals, size_t count)
{
    stream_on_enter();
    thread_yield();
    for (uint64_t i = 0, start = 0; i < count; start += intervals[i++].size)
        stream_on_move(start, intervals[i].size / 2, intervals[i].address);
    TRY(maybe_fail(&refused));
    for (uint64_t i = 0, start = 0; i < count; start += intervals[i++].size) {
        uint64_t half = intervals[i].size / 2;
        stream_on_move(start + half, intervals[i].size - half, intervals[i].address + half);
    }
    return NULL;
}

/* Every byte of a transfer's source is the same. */
static gpupool_error *write_bytes(struct backend *self, const struct backend_interval *targets,
                                  size_t count, struct iov_reader *source)
{
    (void)self;
    if (stream_is_moving())
        return move_values(targets, count);
    return move(targets, count, *(const uint8_t *)source->iov->iov_base);
}

static gpupool_error *read_bytes(struct backend *self, void *target,
                                 const struct backend_interval *sources, size_t count)
{
    (void)self;
    (void)target;
    if (stream_is_moving())
        return move_values(sources, count);
    return move(sources, count, LOADS);
}

static gpupool_error *fill(struct backend *self, const struct backend_interval *targets,
                           size_t count, uint8_t value)
{
    (void)self;
    gpupool_error *error = move(targets, count, value);
    for (size_t i = 0; error && i < count; i++)
        driver.unfilled_granules += targets[i].size / GRANULE;
    return error;
}

static gpupool_error *copy(struct backend *self, struct backend_interval target,
                           struct backend_interval source)
{
    (void)self;
    return move((struct backend_interval[]){target, source}, 1, COPIES);
}

/* ---- The start and the end ---- */

/* A daemon that refuses to restore leaves the memory as it is. */
static void close_driver(struct backend *self)
{
    size_t pools = 0;
    if (world.is_restoring)
        return;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        if (heap != HEAP_DEVICE && self->has_heap[heap])
            pools++;
        if (!driver.has_unusable_memory && !driver.is_lost)
            EXPECT_EQUAL(driver.held_bytes[heap], 0);
    }
    EXPECT_EQUAL(driver.dedicated_count, 0);
    if (!driver.has_unusable_memory && !driver.is_lost)
        EXPECT_WITHIN(driver.region_count, 0, pools);
}

void driver_reset(uint64_t others_bytes, uint64_t loss_odds)
{
    expect_no_memory();
    driver = (struct driver){.backend.creates_zeroed = world.is_host || blunders(4),
                             .others_bytes = others_bytes,
                             .loss_odds = loss_odds};
}

void driver_open(void)
{
    static const struct backend_ops ops = {
        .reserve_addresses = reserve_addresses,
        .free_addresses = free_addresses,
        .sample = sample,
        .create = create,
        .release = release,
        .map = map,
        .unmap = unmap,
        .create_dedicated = create_dedicated,
        .import_dedicated = import_dedicated,
        .export_dedicated = export_dedicated,
        .release_dedicated = release_dedicated,
        .make_keepable = make_keepable,
        .back_addresses = back_addresses,
        .create_keepable = create_keepable,
        .import_extent = import_extent,
        .write = write_bytes,
        .read = read_bytes,
        .fill = fill,
        .copy = copy,
        .close = close_driver,
    };
    driver.backend = (struct backend){
        .ops = &ops,
        .properties = {.kind = world.is_host ? DEVICE_KIND_CPU : DEVICE_KIND_CUDA,
                       .total_memory_bytes = world.device_bytes},
        .granule_bytes = GRANULE,
        .slack_bytes = world.slack_bytes,
        .creates_zeroed = driver.backend.creates_zeroed,
        .is_host_memory = world.is_host,
    };
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        driver.backend.has_heap[heap] = world.heap_bytes[heap] > 0;
        driver.backend.can_map[heap] = world.can_map[heap];
        driver.pool_bases[heap] = 0;
    }
    driver.dedicated_count = 0;
    driver.has_unusable_memory = false;
    driver.is_lost = false;
    driver.is_in_plan = false;
    driver.is_in_clear = false;
}
