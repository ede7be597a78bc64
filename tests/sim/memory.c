#include "tests/sim/memory.h"

#include "tests/sim/driver.h"

enum { SLOTS = 2048 };

static struct extent extents[SLOTS];
static struct region regions[SLOTS]; /* Each one's index is its base in TiB. */
static size_t last_extent, last_region;

#define EACH_EXTENT(extent) \
    for (struct extent *extent = extents; extent < extents + SLOTS; extent++)

/* ---- Addresses ---- */

struct region *region_at(uint64_t address)
{
    EXPECT(address / TIB < SLOTS);
    return &regions[address / TIB];
}

uint64_t region_add(enum heap_kind heap, uint64_t size, bool is_dedicated)
{
    driver.region_count++;
    EXPECT(size && size <= TIB && size % GRANULE == 0 && driver.region_count < SLOTS);
    do
        last_region = last_region % (SLOTS - 1) + 1;
    while (regions[last_region].size);
    size_t table_bytes = size / GRANULE * sizeof(struct extent *);
    regions[last_region] =
        (struct region){.size = size,
                        .heap = heap,
                        .is_dedicated = is_dedicated,
                        .extents = memset(own_resize(NULL, table_bytes), 0, table_bytes)};
    return last_region * TIB;
}

void region_remove(struct region *region)
{
    if (region->pool_file) {
        region->pool_file->has_handle = false;
        region->pool_file->address = 0;
        extent_review(region->pool_file);
    }
    own_resize(region->extents, 0);
    *region = (struct region){0};
    driver.region_count--;
}

static struct extent **entry_at(uint64_t address)
{
    EXPECT(address % TIB < region_at(address)->size);
    return &region_at(address)->extents[address % TIB / GRANULE];
}

/* ---- Extents ---- */

struct extent *extent_add(enum extent_kind kind, enum heap_kind heap, uint64_t size, int value)
{
    EXPECT(size && size % GRANULE == 0);
    do
        last_extent = (last_extent + 1) % SLOTS;
    while (extents[last_extent].size);
    struct extent *extent = &extents[last_extent];
    *extent = (struct extent){.size = size, .heap = heap, .kind = kind};
    runs_init(&extent->contents, size, value);
    if (kind == EXTENT_OWN) {
        driver.held_bytes[heap] += size;
        driver.peak_bytes[heap] = max_u64(driver.peak_bytes[heap], driver.held_bytes[heap]);
    }
    return extent;
}

void extent_review(struct extent *extent)
{
    if (extent->has_handle || extent->descriptor_count)
        return;
    EXPECT(extent->size && !extent->address);
    if (extent->kind == EXTENT_OWN)
        driver.held_bytes[extent->heap] -= extent->size;
    runs_destroy(&extent->contents);
    *extent = (struct extent){0};
}

struct extent *extent_at(uint64_t address)
{
    struct extent *extent = *entry_at(address);
    if (!extent)
        fail("nothing is mapped at %#" PRIx64, address);
    return extent;
}

/* A pool of any size lies around the middle of its file. */
static uint64_t offset_in_file(uint64_t address)
{
    const struct region *region = region_at(address);
    return (region->pool_file->size - region->size) / 2 + address % TIB;
}

static void move_runs(struct runs *to, uint64_t to_start, struct runs *from, uint64_t from_start,
                      uint64_t size)
{
    for (uint64_t done = 0, next; done < size; done = next) {
        struct run run = runs_at(from, from_start + done);
        next = min_u64(size, run.end - from_start);
        runs_set(to, to_start + done, next - done, run.value);
    }
    runs_set(from, from_start, size, 0);
}

static void set_entries(struct backend_interval where, const struct extent *from, struct extent *to)
{
    EXPECT(where.address % GRANULE == 0 && where.heap == region_at(where.address)->heap);
    for (uint64_t at = where.address; at < where.address + where.size; at += GRANULE) {
        EXPECT(*entry_at(at) == from);
        *entry_at(at) = to;
    }
    driver.changes++;
}

void extent_map(struct extent *extent, struct backend_interval where)
{
    struct region *region = region_at(where.address);
    EXPECT(extent->has_handle && !extent->address);
    EXPECT(where.size == extent->size && where.heap == extent->heap);
    set_entries(where, NULL, extent);
    extent->address = where.address;
    region->mapped_bytes += where.size;
    if (region->pool_file)
        move_runs(&extent->contents, 0, &region->pool_file->contents, offset_in_file(where.address),
                  where.size);
}

void extent_unmap(struct backend_interval where)
{
    struct extent *extent = extent_at(where.address);
    EXPECT(where.address == extent->address && where.size == extent->size);
    set_entries(where, extent, NULL);
    extent->address = 0;
    region_at(where.address)->mapped_bytes -= where.size;
}

/* ---- Contents ---- */

struct run memory_load(uint64_t address)
{
    const struct extent *extent = extent_at(address);
    struct run run = runs_at(&extent->contents, address - extent->address);
    return (struct run){extent->address + run.end, run.value};
}

void memory_store(uint64_t address, uint64_t size, int value)
{
    for (uint64_t end = address + size, part; address < end; address += part) {
        struct extent *extent = extent_at(address);
        part = min_u64(end, extent->address + extent->size) - address;
        runs_set(&extent->contents, address - extent->address, part, value);
    }
    driver.changes++;
}

/* ---- All of it ---- */

void memory_note_addresses(void)
{
    EACH_EXTENT (extent) {
        uint64_t size = extent->kind == EXTENT_POOL_FILE ? TIB : extent->size;
        extent->served_at = (struct interval){extent->address, extent->address};
        if (extent->address)
            extent->served_at.end += size;
    }
}

void memory_leave_process(void)
{
    EACH_EXTENT (extent) {
        if (!extent->has_handle || extent->kind == EXTENT_POOL_FILE)
            continue;
        struct extent *file = region_at(extent->address)->pool_file;
        if (file)
            move_runs(&file->contents, offset_in_file(extent->address), &extent->contents, 0,
                      extent->size);
        extent->has_handle = false;
        extent->address = 0;
        extent_review(extent);
    }
    for (struct region *region = regions; region < regions + SLOTS; region++)
        if (region->size)
            region_remove(region);
    driver.changes++;
}

uint64_t memory_count_kept_extents(void)
{
    uint64_t count = 0;
    EACH_EXTENT (extent)
        if (extent->descriptor_count && extent->kind == EXTENT_OWN && extent->address &&
            !region_at(extent->address)->is_dedicated)
            count++;
    return count;
}

void expect_pool_files_zero(void)
{
    EACH_EXTENT (extent)
        if (extent->kind == EXTENT_POOL_FILE)
            EXPECT(extent->contents.count == 1 && extent->contents.items[0].value == 0);
}

void expect_no_memory(void)
{
    EACH_EXTENT (extent)
        EXPECT_EQUAL(extent->size, 0);
    /* So that a seed runs the same whichever came before it. */
    last_extent = 0;
    last_region = 0;
}
