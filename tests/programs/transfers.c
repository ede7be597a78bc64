/* Asynchronous, scattered copies, and frees that wait. */
#include <poll.h>

#include "tests/programs/scenario.h"

enum { PIECE_COUNT = 9000, LARGEST_PIECE = 700 };

static bool is_readable(gpupool_transfer *transfer, int timeout_ms)
{
    struct pollfd wait = {.events = POLLIN};
    OK(gpupool_transfer_descriptor(transfer, &wait.fd));
    return poll(&wait, 1, timeout_ms) == 1;
}

/* The test gives two servers. */
SCENARIO(scattered_pieces_cross_servers_in_order)
{
    static gpupool_piece writes[PIECE_COUNT + 1], reads[PIECE_COUNT];
    const clika_rt_api *rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION);
    const size_t size = 3 * MIB;
    uint8_t *source = random_bytes(size, 1),
            *found = random_bytes((size_t)PIECE_COUNT * LARGEST_PIECE, 2);
    uint8_t *expected[2] = {calloc(1, size), calloc(1, size)};
    uint32_t *dice = (uint32_t *)random_bytes((size_t)PIECE_COUNT * 8, 3);
    void *blocks[2];
    for (size_t i = 0; i < 2; i++) {
        clika_rt_device device;
        OK(rt->device_at(i, &device));
        OK(rt->allocate(device, size, &blocks[i]));
    }
    /* Many pieces overlap, so their order shows. One spans messages, and some are empty. */
    writes[0] = (gpupool_piece){blocks[0], source, size};
    memcpy(expected[0], source, size);
    for (size_t i = 0; i < PIECE_COUNT; i++) {
        size_t roll = dice[2 * i + 1], side = roll >> 31, offset = roll % 100000,
               bytes = roll % LARGEST_PIECE;
        writes[i + 1] = (gpupool_piece){(char *)blocks[side] + offset, source + i, bytes};
        reads[i] = (gpupool_piece){found + i * LARGEST_PIECE, writes[i + 1].target, bytes};
        memcpy(expected[side] + offset, source + i, bytes);
    }

    gpupool_transfer *writing, *reading;
    OK(rt->copy_to_device_async(writes, COUNT_OF(writes), &writing));
    OK(rt->copy_to_host_async(reads, PIECE_COUNT, &reading));
    CHECK(is_readable(reading, 60000) && rt->transfer_wait(writing, 0));
    OK(rt->transfer_finish(writing));
    OK(rt->transfer_finish(reading));
    for (size_t i = 0; i < PIECE_COUNT; i++) {
        size_t roll = dice[2 * i + 1];
        CHECK(memcmp(reads[i].target, expected[roll >> 31] + roll % 100000, reads[i].size) == 0);
    }
    free(source), free(found), free(expected[0]), free(expected[1]), free(dice);
}

SCENARIO(transfers_fail_and_are_cancelled_one_by_one)
{
    gpupool_transfer *transfers[4], *none = NULL;
    uint8_t *data = random_bytes(32 * MIB, 4), zeros[8] = {0};
    connect_and_lease();
    char *large = allocate(32 * MIB), *small = allocate(8), *doomed = allocate(8);
    FAILS(gpupool_write_async(client, (gpupool_piece[]){{small, data, 8}, {small, data, 9}}, 2,
                              &none),
          OUT_OF_RANGE, "piece 1");
    FAILS(gpupool_read_async(client, &(gpupool_piece){large, small, 8}, 1, &none), INVALID_ARGUMENT,
          "host memory is needed");
    CHECK(!none && device_holds(small, zeros, 8));
    OK(gpupool_read_async(client, NULL, 0, &none));
    CHECK(is_readable(none, 0));
    OK(gpupool_transfer_finish(none));

    ask("pause_server");
    OK(gpupool_write_async(client, &(gpupool_piece){large, data, 32 * MIB}, 1, &transfers[0]));
    OK(gpupool_write_async(client, &(gpupool_piece){small, data, 8}, 1, &transfers[1]));
    OK(gpupool_write_async(client, &(gpupool_piece){doomed, data, 8}, 1, &transfers[2]));
    OK(gpupool_write_async(client, &(gpupool_piece){large, zeros, 8}, 1, &transfers[3]));
    CHECK(!gpupool_transfer_wait(transfers[0], 20) && !is_readable(transfers[0], 0));
    gpupool_transfer_cancel(transfers[0]);
    gpupool_transfer_cancel(transfers[1]);
    OK(gpupool_free(client, doomed));
    ask("resume_server");
    FAILS(gpupool_transfer_finish(transfers[0]), CANCELLED, "cancelled");
    FAILS(gpupool_transfer_finish(transfers[1]), CANCELLED, "cancelled");
    FAILS(gpupool_transfer_finish(transfers[2]), NOT_FOUND, "holds no allocation");
    OK(gpupool_transfer_finish(transfers[3]));
    CHECK(device_holds(small, zeros, 8) && device_holds(large, zeros, 8));

    for (size_t i = 0; i < 4; i++)
        OK(gpupool_read_async(client, &(gpupool_piece){data, large, 32 * MIB}, 1, &transfers[i]));
    gpupool_disconnect(client);
    client = NULL;
    for (size_t i = 0; i < 4; i++) {
        CHECK(gpupool_transfer_wait(transfers[i], 0));
        gpupool_error_free(gpupool_transfer_finish(transfers[i]));
    }
    free(data);
}

SCENARIO(a_free_comes_before_the_next_call_or_soon_by_itself)
{
    gpupool_lease *other;
    void *pointer;
    connect_and_lease();
    OK(gpupool_lease_acquire(client, 0, NULL, &other));
    for (int i = 0; i < 100; i++) {
        OK(gpupool_free(client, allocate(GIB)));
        OK(gpupool_free(client, allocate(GIB)));
        OK(gpupool_alloc(other, GIB, NULL, &pointer));
        OK(gpupool_free(client, pointer));
        CHECK(i % 2 || stats().active_bytes == 0);
    }
    void *many[1000];
    for (size_t i = 0; i < COUNT_OF(many); i++)
        many[i] = allocate(1);
    for (size_t i = 0; i < COUNT_OF(many); i++)
        OK(gpupool_free(client, many[i]));
    ask("await_empty");
}
