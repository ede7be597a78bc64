/* What server/backend/backend.h promises, on the first device of a backend.
 * Usage: conformance host|cuda CASE, or no arguments for the list of cases. Each heap gets the case
 * in turn, in one process since a GPU's context is slow to make. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/limits.h"
#include "server/backend/backend.h"
#include "server/pool/pool.h"

static struct backend *backend;
static enum heap_kind heap;
static uint64_t granule, base, address_bytes;

static void check(bool holds, const char *text, int line)
{
    if (!holds) {
        (void)fprintf(stderr, "conformance.c:%d, on heap %d: %s\n", line, heap, text);
        _Exit(1);
    }
}

static void check_ok(gpupool_error *error, int line)
{
    check(!error, error ? error->message : "", line);
}

#define AT(address, size) ((struct backend_interval){base + (address), size, heap, false})
#define CHECK(holds) check(holds, #holds, __LINE__)
#define DO(operation, ...) check_ok(backend->ops->operation(backend, __VA_ARGS__), __LINE__)

struct extent {
    struct backend_interval where;
    uint64_t handle;
};

static struct extent bring_up(uint64_t address, uint64_t size)
{
    struct extent extent = {AT(address, size), 0};
    DO(create, heap, size, &extent.handle);
    DO(map, extent.where, extent.handle);
    if (!backend->creates_zeroed)
        DO(fill, &extent.where, 1, 0);
    return extent;
}

static void take_down(struct extent extent)
{
    DO(unmap, extent.where);
    DO(release, heap, extent.where.size, extent.handle);
}

static bool holds_only(struct backend_interval where, uint8_t value)
{
    static _Thread_local uint8_t found[PIECE_BYTES];
    for (uint64_t done = 0; done < where.size; done += sizeof found) {
        struct backend_interval piece = where;
        piece.address += done;
        piece.size = min_u64(where.size - done, sizeof found);
        memset(found, ~value, piece.size);
        DO(read, found, &piece, 1);
        if (found[0] != value || memcmp(found, found + 1, piece.size - 1) != 0)
            return false;
    }
    return true;
}

static void new_extents_are_zero_where_others_were_dirty(void)
{
    for (int round = 0; round < 3; round++) {
        struct extent extent = bring_up(0, LARGE_EXTENT_GRANULES * granule);
        CHECK(holds_only(extent.where, 0));
        DO(fill, &extent.where, 1, 0xAB);
        take_down(extent);
    }
}

static void bytes_cross_extents_and_parts(void)
{
    struct extent first = bring_up(0, granule), second = bring_up(granule, 4 * granule);
    static uint8_t data[PIECE_BYTES], found[PIECE_BYTES];
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)(i * 2654435761U >> 13);
    struct iovec parts[] = {{data, 5}, {data + 5, 0}, {data + 5, sizeof data - 5}};
    struct backend_interval places[] = {AT(3 * granule + 1, 9),
                                        AT(granule - 1001, sizeof data - 9)};
    DO(write, places, 2, &(struct iov_reader){.iov = parts, .left_bytes = sizeof data});
    DO(read, found, places, 2);
    CHECK(memcmp(found, data, sizeof data) == 0);

    DO(copy, AT(4 * granule + 3, places[1].size), places[1]);
    DO(read, found, &AT(4 * granule + 3, places[1].size), 1);
    CHECK(memcmp(found, data + 9, places[1].size) == 0);
    take_down(first);
    take_down(second);
}

static void a_fill_keeps_to_its_range(void)
{
    struct extent extent = bring_up(0, 4 * granule);
    const uint64_t sizes[] = {1, 4095, 64 * KIB + 1, 2 * granule + 7};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        DO(fill, &extent.where, 1, 0xFF);
        DO(fill, &AT(13, sizes[i]), 1, 0);
        CHECK(holds_only(AT(0, 13), 0xFF));
        CHECK(holds_only(AT(13, sizes[i]), 0));
        CHECK(holds_only(AT(13 + sizes[i], granule), 0xFF));
    }
    take_down(extent);
}

static void a_clean_extent_moves_to_the_far_end(void)
{
    struct extent extent = bring_up(0, 4 * granule);
    DO(unmap, extent.where);
    extent.where.address = base + address_bytes - extent.where.size;
    DO(map, extent.where, extent.handle);
    CHECK(holds_only(extent.where, 0));
    DO(fill, &extent.where, 1, 7);
    CHECK(holds_only(extent.where, 7));
    take_down(extent);
}

/* The driver takes and gives back page tables as it likes, and may not show managed memory. */
static bool differ_by(struct sample without, struct sample with, uint64_t size)
{
    uint64_t slack = 16 * MIB, found = subtract_floor(without.free_bytes, with.free_bytes);
    uint64_t least = heap == HEAP_DEVICE ? size : 0, most = heap == HEAP_MANAGED ? size : least;
    return found + slack >= least && found <= most + slack;
}

static void free_memory_follows_the_extents(void)
{
    uint64_t size = 256 * MIB;
    struct sample before, during, after;
    DO(sample, &before);
    struct extent extent = bring_up(0, size);
    DO(sample, &during);
    take_down(extent);
    DO(sample, &after);
    CHECK(before.free_bytes <= backend->properties.total_memory_bytes);
    CHECK(differ_by(before, during, size));
    CHECK(differ_by(after, during, size));
}

static void a_dedicated_is_zero_and_the_same_memory_once_imported(void)
{
    for (int round = 0; round < 3 && backend->can_map[heap]; round++) {
        struct backend_dedicated own = {{0, 2 * granule, heap, true}, 0, false}, imported = own;
        int descriptor = -1;
        DO(create_dedicated, &own);
        CHECK(holds_only(own.where, 0));
        DO(export_dedicated, own, &descriptor);
        DO(import_dedicated, &imported, descriptor, own.where.size);
        CHECK(close(descriptor) == 0);
        DO(fill, &own.where, 1, 0xAB);
        CHECK(holds_only(imported.where, 0xAB));
        DO(fill, &own.where, 1, 0);
        CHECK(holds_only(imported.where, 0));
        DO(fill, &imported.where, 1, 0xCD);
        DO(release_dedicated, own);
        CHECK(holds_only(imported.where, 0xCD));
        DO(release_dedicated, imported);
    }
}

static void *use_own_extent(void *argument)
{
    const struct extent *extent = argument;
    for (int round = 1; round <= 50; round++) {
        uint8_t value = (uint8_t)((uint64_t)round + extent->where.address / granule * 64);
        DO(fill, &extent->where, 1, value);
        CHECK(holds_only(extent->where, value));
    }
    return NULL;
}

static void threads_move_bytes_beside_plans(void)
{
    pthread_t threads[BACKEND_THREADS - 1];
    struct extent extents[COUNT_OF(threads)];
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        extents[i] = bring_up(i * granule, granule);
        CHECK(pthread_create(&threads[i], NULL, use_own_extent, &extents[i]) == 0);
    }
    for (int round = 0; round < 100; round++)
        take_down(bring_up(COUNT_OF(threads) * granule, granule));
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        pthread_join(threads[i], NULL);
        take_down(extents[i]);
    }
}

static void run_on_heap(void (*run)(void))
{
    DO(reserve_addresses, heap, address_bytes, &base);
    run();
    if (heap == HEAP_DEVICE)
        DO(free_addresses, base, address_bytes);
}

#define CASE(name) \
    { \
#name, name \
    }

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(new_extents_are_zero_where_others_were_dirty),
        CASE(bytes_cross_extents_and_parts),
        CASE(a_fill_keeps_to_its_range),
        CASE(a_clean_extent_moves_to_the_far_end),
        CASE(free_memory_follows_the_extents),
        CASE(a_dedicated_is_zero_and_the_same_memory_once_imported),
        CASE(threads_move_bytes_beside_plans),
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (argc < 3)
            puts(cases[i].name);
        if (argc < 3 || strcmp(argv[2], cases[i].name) != 0)
            continue;
        struct backend *backends[MAX_DEVICES];
        size_t count = 1;
        if (strcmp(argv[1], "host") == 0)
            check_ok(host_backend_open(8 * GIB, "", backends), __LINE__);
        else
            check_ok(cuda_backends_open(backends, &count), __LINE__);
        backend = backends[0];
        check(!backend->properties.unavailable_reason[0], backend->properties.unavailable_reason,
              __LINE__);
        granule = backend->granule_bytes;
        address_bytes = pool_address_bytes(backend->properties.total_memory_bytes, granule);
        for (heap = 0; heap < HEAP_COUNT; heap++)
            if (backend->has_heap[heap])
                run_on_heap(cases[i].run);
        while (count--)
            backends[count]->ops->close(backends[count]);
        return 0;
    }
    return argc < 3 ? 0 : 2;
}
