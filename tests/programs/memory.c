/* Pointers, copies and bad input. */
#include <pthread.h>

#include "tests/programs/scenario.h"

SCENARIO(copies_of_any_size_through_interior_pointers)
{
    const size_t sizes[] = {1, 255, MIB - 1, MIB, MIB + 1, 100 * MIB};
    connect_and_lease();
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        size_t size = sizes[i];
        uint8_t *data = random_bytes(size, i), edges[2] = {1, 1};
        char *first = allocate(size + 2), *second = allocate(size + 7);
        OK(gpupool_write(client, first + 1, data, size));
        OK(gpupool_copy(client, second + 7, first + 1, size));
        CHECK(device_holds(second + 7, data, size));
        OK(gpupool_read(client, &edges[0], first, 1));
        OK(gpupool_read(client, &edges[1], first + size + 1, 1));
        CHECK(edges[0] == 0 && edges[1] == 0);
        OK(gpupool_fill(client, first + 1, 0xEE, size));
        CHECK(device_holds(first + 1, memset(data, 0xEE, size), size));
        OK(gpupool_free(client, first));
        OK(gpupool_free(client, second));
        free(data);
    }
    CHECK(stats().active_bytes == 0 && stats().num_frees == 2 * COUNT_OF(sizes));
}

SCENARIO(past_the_4_gib_mark)
{
    const size_t size = 8 * MIB, offsets[] = {0, 4 * GIB - 4 * MIB, 5 * GIB + 1, 6 * GIB - size};
    connect_and_lease();
    char *block = allocate(6 * GIB);
    for (int is_reading = 0; is_reading < 2; is_reading++) {
        for (size_t i = 0; i < COUNT_OF(offsets); i++) {
            uint8_t *data = random_bytes(size, i);
            if (is_reading)
                CHECK(device_holds(block + offsets[i], data, size));
            else
                OK(gpupool_write(client, block + offsets[i], data, size));
            free(data);
        }
    }
    /* An offset cut to 32 bits would have landed here. */
    CHECK(device_holds(block + GIB + 1, (uint8_t[64]){0}, 64));
    OK(gpupool_fill(client, block + 4 * GIB + 5, 7, 2));
    OK(gpupool_copy(client, block + 5 * GIB, block + 4 * GIB + 5, 2));
    CHECK(device_holds(block + 5 * GIB, "\7\7", 2));
    FAILS(gpupool_fill(client, block + 6 * GIB - 1, 0, 2), OUT_OF_RANGE, "6442450944 bytes");
    CHECK(stats().active_bytes == 6 * GIB);
}

SCENARIO(bad_input_is_refused_and_counts_nothing)
{
    char host[16];
    void *out = host;
    connect_and_lease();
    char *block = allocate(1000), *freed = allocate(1000);
    OK(gpupool_free(client, freed));
    char *later = allocate(1000);

    FAILS(gpupool_free(client, freed), INVALID_POINTER, "freed already");
    FAILS(gpupool_read(client, host, freed, 1), INVALID_POINTER, "freed already");
    FAILS(gpupool_free(client, block + 1), INVALID_POINTER, "is inside the allocation");
    FAILS(gpupool_free(client, host), INVALID_POINTER, "not a device pointer");
    FAILS(gpupool_alloc(lease, SIZE_MAX, NULL, &out), INVALID_ARGUMENT, "overflow");
    FAILS(gpupool_alloc(lease, 1000 * TIB, NULL, &out), OUT_OF_MEMORY, "cannot allocate 1000TiB");
    FAILS(gpupool_write(client, block + 999, host, 2), OUT_OF_RANGE, "at offset 999");
    FAILS(gpupool_write(client, block + 1000, host, 1), OUT_OF_RANGE, "at offset 1000");
    FAILS(gpupool_read(client, host, block + 1, SIZE_MAX), OUT_OF_RANGE, "which has 1000 bytes");
    FAILS(gpupool_write(client, block, later, 8), INVALID_ARGUMENT, "where host memory is needed");
    FAILS(gpupool_write(client, block, NULL, 8), INVALID_ARGUMENT, "gpupool_write was given NULL");
    FAILS(gpupool_copy(client, block, block + 1, 2), INVALID_ARGUMENT, "overlap");
    FAILS(gpupool_lease_acquire(client, 99, NULL, &lease), NOT_FOUND, "no such device");
    CHECK(out == host);

    OK(gpupool_alloc(lease, 0, NULL, &out));
    CHECK(out == NULL);
    OK(gpupool_free(client, NULL));
    OK(gpupool_write(client, NULL, NULL, 0));
    gpupool_memory_stats now = stats();
    CHECK(now.num_allocs == 3 && now.num_frees == 1 && now.num_oom == 1);
    CHECK(now.active_bytes == 2048 && now.requested_bytes == 2000);

    OK(gpupool_lease_release(lease));
    FAILS(gpupool_free(client, block), INVALID_POINTER, "lease released");
    CHECK(stats().active_bytes == 0);
}

SCENARIO(batches_are_all_or_none)
{
    void *blocks[3] = {0};
    gpupool_alloc_options options = {.struct_size = sizeof options, .alignment = 2 * MIB};
    connect_and_lease();
    FAILS(gpupool_alloc_many(lease, (size_t[]){MIB, TIB, MIB}, 3, NULL, blocks), OUT_OF_MEMORY,
          "3 blocks");
    CHECK(stats().num_allocs == 0 && stats().num_oom == 1 && !blocks[0]);
    OK(gpupool_alloc_many(lease, (size_t[]){1, 0, 3 * MIB}, 3, &options, blocks));
    CHECK(blocks[0] && !blocks[1] && blocks[2] && stats().num_allocs == 2);
    CHECK(((uintptr_t)blocks[0] | (uintptr_t)blocks[2]) % (2 * MIB) == 0);
}

SCENARIO(more_blocks_than_a_process_may_have_mappings)
{
    static size_t sizes[4096];
    static void *blocks[4096];
    connect_and_lease();
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        sizes[i] = 100;
    for (int i = 0; i < 25; i++)
        OK(gpupool_alloc_many(lease, sizes, COUNT_OF(sizes), NULL, blocks));
    CHECK(stats().num_allocs == 102400);
    OK(gpupool_lease_release(lease));
    CHECK(stats().num_frees == 102400 && stats().active_bytes == 0);
}

SCENARIO(structs_may_be_older_or_newer)
{
    struct {
        gpupool_memory_stats known;
        uint64_t future;
    } result;
    struct {
        gpupool_alloc_options known;
        uint64_t future;
    } options = {.known.struct_size = sizeof options};
    void *out;
    connect_and_lease();
    OK(gpupool_alloc(lease, 1, &options.known, &out));
    options.future = 1;
    FAILS(gpupool_alloc(lease, 1, &options.known, &out), UNSUPPORTED, "does not have");

    memset(&result, 0xFF, sizeof result);
    FAILS(gpupool_get_memory_stats(client, 0, &result.known), INVALID_ARGUMENT, "struct_size");
    result.known.struct_size = offsetof(gpupool_memory_stats, requested_bytes);
    OK(gpupool_get_memory_stats(client, 0, &result.known));
    CHECK(result.known.active_bytes == 256 && result.known.requested_bytes == UINT64_MAX);
    result.known.struct_size = sizeof result;
    OK(gpupool_get_memory_stats(client, 0, &result.known));
    CHECK(result.known.requested_bytes == 1 && result.future == 0);
}

enum { THREADS = 8, ROUNDS = 40 };

static void *churn(void *argument)
{
    uint64_t number = *(uint64_t *)argument;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        size_t size = 1 + (number * 7919 + round * 104729) * 31 % (3 * MIB);
        uint8_t *data = random_bytes(size, number * ROUNDS + round), *zeros = calloc(1, size);
        char *block = allocate(size);
        CHECK(zeros && device_holds(block, zeros, size));
        OK(gpupool_write(client, block, data, size));
        gpupool_memory_stats now = stats();
        CHECK(now.requested_bytes <= now.active_bytes && now.active_bytes <= now.reserved_bytes);
        CHECK(now.cached_bytes == now.reserved_bytes - now.active_bytes);
        CHECK(device_holds(block, data, size));
        OK(gpupool_free(client, block));
        free(data);
        free(zeros);
    }
    return NULL;
}

SCENARIO(threads_share_a_client)
{
    pthread_t threads[THREADS];
    uint64_t numbers[THREADS];
    connect_and_lease();
    for (size_t i = 0; i < THREADS; i++) {
        numbers[i] = i;
        CHECK(pthread_create(&threads[i], NULL, churn, &numbers[i]) == 0);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK(stats().num_frees == (uint64_t)THREADS * ROUNDS && stats().active_bytes == 0);
}
