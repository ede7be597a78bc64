#include "tests/sim/driver.h"

enum { SLOTS = 4096, REGION_SHIFT = 40 };

/* A handle is an index in `extents`, and 0 is none. */
struct extent {
    uint64_t size, address; /* Each is 0 while there is none. */
    enum heap_kind heap;
    bool was_mapped, is_imported;
    struct runs contents;
};

/* A range of addresses, whose index in `regions` is their high bits. */
struct region {
    uint64_t size, mapped_bytes;
    enum heap_kind heap;
    bool is_dedicated;
    uint16_t *handles; /* For each granule. */
};

struct driver driver;
static struct extent extents[SLOTS];
static struct region regions[SLOTS];
static size_t last_extent, last_region;

/* Static, so that the driver's calls use up none of the product's mallocs. */
static gpupool_error refused = {STATUS_INTERNAL, "the driver refused"};
static gpupool_error full = {STATUS_OUT_OF_MEMORY, "the driver is out of memory"};
static gpupool_error lost = {STATUS_DEVICE_FAILED, "the GPU has fallen off the bus"};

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

static struct region *region_at(uint64_t address)
{
    EXPECT(address >> REGION_SHIFT < SLOTS);
    return &regions[address >> REGION_SHIFT];
}

static uint16_t *handle_at(uint64_t address)
{
    uint64_t offset = address % (UINT64_C(1) << REGION_SHIFT);
    EXPECT(offset < region_at(address)->size);
    return &region_at(address)->handles[offset / GRANULE];
}

uint64_t driver_mapped_bytes(uint64_t base)
{
    return region_at(base)->mapped_bytes;
}

static struct extent *extent_at(uint64_t address)
{
    uint16_t handle = *handle_at(address);
    if (!handle)
        fail("nothing is mapped at %#" PRIx64, address);
    return &extents[handle];
}

struct run driver_load(uint64_t address)
{
    const struct extent *extent = extent_at(address);
    struct run run = runs_at(&extent->contents, address - extent->address);
    return (struct run){extent->address + run.end, run.value};
}

void driver_store(uint64_t address, uint64_t size, int value)
{
    for (uint64_t end = address + size, part; address < end; address += part) {
        struct extent *extent = extent_at(address);
        part = min_u64(end, extent->address + extent->size) - address;
        runs_set(&extent->contents, address - extent->address, part, value);
    }
    driver.changes++;
}

static uint64_t add_region(enum heap_kind heap, uint64_t size, bool is_dedicated)
{
    driver.region_count++;
    EXPECT(size && size % GRANULE == 0 && driver.region_count < SLOTS);
    do
        last_region = last_region % (SLOTS - 1) + 1;
    while (regions[last_region].size);
    size_t table_bytes = size / GRANULE * sizeof(uint16_t);
    regions[last_region] = (struct region){size, 0, heap, is_dedicated,
                                           memset(own_resize(NULL, table_bytes), 0, table_bytes)};
    return (uint64_t)last_region << REGION_SHIFT;
}

static void remove_region(struct region *region)
{
    own_resize(region->handles, 0);
    *region = (struct region){0};
    driver.region_count--;
}

static uint64_t add_extent(enum heap_kind heap, uint64_t size, int value, bool is_imported)
{
    EXPECT(size && size % GRANULE == 0);
    do
        last_extent = last_extent % (SLOTS - 1) + 1;
    while (extents[last_extent].size);
    extents[last_extent] = (struct extent){.size = size, .heap = heap, .is_imported = is_imported};
    runs_init(&extents[last_extent].contents, size, value);
    if (!is_imported) {
        driver.held_bytes[heap] += size;
        driver.peak_bytes[heap] = max_u64(driver.peak_bytes[heap], driver.held_bytes[heap]);
        driver.created[heap]++;
        EXPECT(driver.held_bytes[heap] <= world.heap_bytes[heap]);
    }
    return last_extent;
}

static void remove_extent(struct extent *extent)
{
    if (!extent->is_imported)
        driver.held_bytes[extent->heap] -= extent->size;
    runs_destroy(&extent->contents);
    *extent = (struct extent){0};
}

static void set_handles(struct backend_interval where, uint64_t from, uint64_t to)
{
    struct extent *extent = &extents[from ? from : to];
    struct region *region = region_at(where.address);
    EXPECT(where.address % GRANULE == 0 && where.size == extent->size);
    EXPECT(extent->address == (from ? where.address : 0));
    EXPECT(where.heap == extent->heap && where.heap == region->heap);
    for (uint64_t at = where.address; at < where.address + where.size; at += GRANULE) {
        EXPECT(*handle_at(at) == from);
        *handle_at(at) = (uint16_t)to;
    }
    extent->address = to ? where.address : 0;
    if (to)
        region->mapped_bytes += where.size;
    else
        region->mapped_bytes -= where.size;
    driver.changes++;
}

static gpupool_error *reserve_addresses(struct backend *self, enum heap_kind heap, uint64_t size,
                                        uint64_t *out_base)
{
    EXPECT(self->has_heap[heap]);
    TRY(maybe_fail(&refused));
    *out_base = add_region(heap, size, false);
    if (!driver.pool_bases[heap])
        driver.pool_bases[heap] = *out_base;
    return NULL;
}

static gpupool_error *free_addresses(struct backend *self, uint64_t base, uint64_t size)
{
    (void)self;
    TRY(maybe_fail_for_good());
    EXPECT(region_at(base)->size == size && region_at(base)->mapped_bytes == 0);
    remove_region(region_at(base));
    return NULL;
}

static gpupool_error *sample(struct backend *self, struct sample *out)
{
    (void)self;
    TRY(maybe_fail(&refused));
    driver.sampled_others_bytes = driver.others_bytes;
    driver.least_others_bytes = min_u64(driver.least_others_bytes, driver.others_bytes);
    *out =
        (struct sample){.free_bytes = driver_free_bytes(), .bar1_free_bytes = driver.others_bytes};
    return NULL;
}

static gpupool_error *find_memory(enum heap_kind heap, uint64_t size)
{
    driver.memory_calls++;
    TRY(maybe_fail(faults[FAULT_DRIVER].calls % 4 ? &full : &refused));
    if (!is_on_device(heap) || size + world.slack_bytes <= driver_free_bytes())
        return NULL;
    tally(ON_driver_was_full);
    return &full;
}

static gpupool_error *create(struct backend *self, enum heap_kind heap, uint64_t size,
                             uint64_t *out_handle)
{
    TRY(find_memory(heap, size));
    *out_handle = add_extent(heap, size, self->creates_zeroed ? 0 : GARBAGE, false);
    return NULL;
}

static gpupool_error *release(struct backend *self, enum heap_kind heap, uint64_t size,
                              uint64_t handle)
{
    (void)self;
    TRY(maybe_fail_for_good());
    EXPECT(extents[handle].size == size && extents[handle].heap == heap);
    EXPECT(!extents[handle].address);
    remove_extent(&extents[handle]);
    return NULL;
}

static gpupool_error *map(struct backend *self, struct backend_interval where, uint64_t handle)
{
    (void)self;
    TRY(maybe_fail(&refused));
    set_handles(where, 0, handle);
    if (extents[handle].was_mapped)
        tally(ON_extent_moved);
    extents[handle].was_mapped = true;
    return NULL;
}

static gpupool_error *unmap(struct backend *self, struct backend_interval where)
{
    (void)self;
    driver.memory_calls++;
    TRY(maybe_fail_for_good());
    set_handles(where, (uint64_t)(extent_at(where.address) - extents), 0);
    return NULL;
}

static void add_dedicated(struct backend_dedicated *dedicated, int value, bool is_imported)
{
    EXPECT(world.can_map[dedicated->where.heap]);
    dedicated->handle =
        add_extent(dedicated->where.heap, dedicated->where.size, value, is_imported);
    dedicated->where.address = add_region(dedicated->where.heap, dedicated->where.size, true);
    set_handles(dedicated->where, 0, dedicated->handle);
    driver.dedicated_count++;
}

static gpupool_error *create_dedicated(struct backend *self, struct backend_dedicated *dedicated)
{
    (void)self;
    TRY(find_memory(dedicated->where.heap, dedicated->where.size));
    add_dedicated(dedicated, 0, false);
    return NULL;
}

/* The descriptor is the byte that the client's memory is full of. */
static gpupool_error *import_dedicated(struct backend *self, struct backend_dedicated *dedicated,
                                       int descriptor, uint64_t used_bytes)
{
    (void)self;
    TRY(maybe_fail(&refused));
    add_dedicated(dedicated, GARBAGE, true);
    driver_store(dedicated->where.address, used_bytes, descriptor);
    return NULL;
}

/* The descriptor is the handle. */
static gpupool_error *export_dedicated(struct backend *self, struct backend_dedicated dedicated,
                                       int *out)
{
    (void)self;
    TRY(maybe_fail(&refused));
    EXPECT(extents[dedicated.handle].address == dedicated.where.address &&
           !extents[dedicated.handle].is_imported);
    *out = (int)dedicated.handle;
    return NULL;
}

static gpupool_error *release_dedicated(struct backend *self, struct backend_dedicated dedicated)
{
    (void)self;
    gpupool_error *error = maybe_fail(&refused);
    if (error && !extents[dedicated.handle].is_imported && is_on_device(dedicated.where.heap))
        driver_set_others(driver.others_bytes + dedicated.where.size);
    set_handles(dedicated.where, dedicated.handle, 0);
    remove_extent(&extents[dedicated.handle]);
    remove_region(region_at(dedicated.where.address));
    driver.dedicated_count--;
    return error;
}

enum { LOADS = -1, COPIES = -2 };

/* `what` is one of those, or a byte to store. */
static void move_interval(const struct backend_interval *intervals, size_t index, uint64_t offset,
                          uint64_t end, int what)
{
    uint64_t address = intervals[index].address;
    EXPECT(region_at(address)->heap == intervals[index].heap);
    EXPECT(region_at(address)->is_dedicated == intervals[index].is_dedicated);
    if (what >= 0)
        driver_store(address + offset, end - offset, what);
    for (uint64_t at = offset, next; what == COPIES && at < end; at = next) {
        struct run run = driver_load(intervals[1].address + at);
        next = min_u64(end, run.end - intervals[1].address);
        driver_store(address + at, next - at, run.value);
    }
    if (thread_current() != DEVICE_THREAD)
        transfer_on_move(index, offset, end - offset, address + offset);
}

/* Half of the bytes move, and the rest after a stall, unless the call fails there. */
static gpupool_error *move(const struct backend_interval *intervals, size_t count, int what)
{
    bool is_clear = thread_current() == DEVICE_THREAD;
    if (!is_clear)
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
    if (!is_clear)
        transfer_on_leave();
    return error;
}

/* Every byte of a source is the same. */
static gpupool_error *write_bytes(struct backend *self, const struct backend_interval *targets,
                                  size_t count, struct iov_reader *source)
{
    (void)self;
    return move(targets, count, *(const uint8_t *)source->iov->iov_base);
}

static gpupool_error *read_bytes(struct backend *self, void *target,
                                 const struct backend_interval *sources, size_t count)
{
    (void)self;
    (void)target;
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

static void close_driver(struct backend *self)
{
    size_t pools = 0;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        if (heap != HEAP_DEVICE && self->has_heap[heap])
            pools++;
        if (!driver.has_unusable_memory && !driver.is_lost)
            EXPECT_EQUAL(driver.held_bytes[heap], 0);
    }
    EXPECT_EQUAL(driver.dedicated_count, 0);
    if (!driver.has_unusable_memory && !driver.is_lost)
        EXPECT_WITHIN(driver.region_count, 0, pools);
    for (size_t i = 0; i < SLOTS; i++) {
        if (extents[i].size)
            remove_extent(&extents[i]);
        if (regions[i].size)
            remove_region(&regions[i]);
    }
}

struct backend *driver_open(uint64_t others_bytes, uint64_t loss_odds)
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
        .write = write_bytes,
        .read = read_bytes,
        .fill = fill,
        .copy = copy,
        .close = close_driver,
    };
    last_extent = 0;
    last_region = 0;
    driver = (struct driver){
        .backend = {.ops = &ops,
                    .properties.total_memory_bytes = world.device_bytes,
                    .granule_bytes = GRANULE,
                    .slack_bytes = world.slack_bytes,
                    .creates_zeroed = blunders(4)},
        .others_bytes = others_bytes,
        .loss_odds = loss_odds,
    };
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        driver.backend.has_heap[heap] = world.heap_bytes[heap] > 0;
        driver.backend.can_map[heap] = world.can_map[heap];
    }
    return &driver.backend;
}
