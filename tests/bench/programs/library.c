/* gpupool's side, through the public header alone. The environment names the servers. */
#include <gpupool/gpupool.h>
#include <stdlib.h>

#include "tests/bench/programs/contender.h"

enum { BLOCK_BYTES = 4096, BATCH = 256, LARGEST_BATCH = 4096, PIECES = 4096 };

static gpupool_client *client;
static gpupool_lease *lease;

static void ok(gpupool_error *error)
{
    if (error)
        fail("%s", gpupool_error_message(error));
}

/* ---- Calls ---- */

static void stats(void)
{
    ok(gpupool_get_memory_stats(
        client, 0, &(gpupool_memory_stats){.struct_size = sizeof(gpupool_memory_stats)}));
}

static void allocate_and_free(void)
{
    void *block;
    ok(gpupool_alloc(lease, BLOCK_BYTES, NULL, &block));
    ok(gpupool_free(client, block));
}

/* Times only the allocations. The call after the frees keeps late ones out of the next time. */
static void time_allocations(uint64_t count, bool is_batched)
{
    size_t sizes[BATCH];
    void *blocks[BATCH];
    for (size_t i = 0; i < BATCH; i++)
        sizes[i] = BLOCK_BYTES;
    for (; count; count--) {
        uint64_t began = monotonic_ns();
        if (is_batched)
            ok(gpupool_alloc_many(lease, sizes, BATCH, NULL, blocks));
        for (size_t i = 0; i < BATCH && !is_batched; i++)
            ok(gpupool_alloc(lease, sizes[i], NULL, &blocks[i]));
        answer(monotonic_ns() - began);
        for (size_t i = 0; i < BATCH; i++)
            ok(gpupool_free(client, blocks[i]));
        stats();
    }
}

static void time_singles(uint64_t count)
{
    time_allocations(count, false);
}

static void time_batch(uint64_t count)
{
    time_allocations(count, true);
}

/* ---- Copies ---- */

static uint8_t *device;

static void write_all(void)
{
    ok(gpupool_write(client, device, host.bytes, host.size));
}

static void read_all(void)
{
    ok(gpupool_read(client, host.bytes, device, host.size));
}

static void allocate_device(void)
{
    void *block;
    ok(gpupool_alloc(lease, host.size, NULL, &block));
    device = block;
}

/* Warms both ends, and moves nothing between them. */
static void warm(uint64_t size)
{
    host_prepare(size);
    allocate_device();
    ok(gpupool_fill(client, device, 1, size));
}

static void replace_device(void)
{
    ok(gpupool_free(client, device));
    allocate_device();
}

static void cycle(void)
{
    write_all();
    read_all();
    replace_device();
}

static void write_fresh(void)
{
    replace_device();
    write_all();
}

static void check_fresh(uint64_t unused)
{
    (void)unused;
    check_round_trip(write_fresh, read_all);
}

/* ---- Copies from the second server to the first ---- */

static void *second_device;

static void copy_all(void)
{
    ok(gpupool_copy(client, device, second_device, host.size));
}

static void write_through_second(void)
{
    ok(gpupool_write(client, second_device, host.bytes, host.size));
    copy_all();
}

static void prepare_second(uint64_t unused)
{
    (void)unused;
    gpupool_lease *second;
    ok(gpupool_lease_acquire(client, 1, NULL, &second));
    ok(gpupool_alloc(second, host.size, NULL, &second_device));
    check_round_trip(write_through_second, read_all);
}

/* ---- Scattered copies ---- */

static gpupool_piece uploads[PIECES], downloads[PIECES];

static void write_scattered(void)
{
    gpupool_transfer *transfer;
    ok(gpupool_write_async(client, uploads, PIECES, &transfer));
    ok(gpupool_transfer_finish(transfer));
}

static void read_scattered(void)
{
    gpupool_transfer *transfer;
    ok(gpupool_read_async(client, downloads, PIECES, &transfer));
    ok(gpupool_transfer_finish(transfer));
}

static void shuffle(size_t order[PIECES])
{
    for (size_t i = 0; i < PIECES; i++) {
        size_t other = random_below(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
}

/* Cuts the prepared memory into pieces, in a random order at each end. */
static void scatter(uint64_t unused)
{
    (void)unused;
    static size_t here[PIECES], there[PIECES];
    size_t size = host.size / PIECES;
    shuffle(here);
    shuffle(there);
    for (size_t i = 0; i < PIECES; i++) {
        uint8_t *near = host.bytes + here[i] * size, *far = device + there[i] * size;
        uploads[i] = (gpupool_piece){far, near, size};
        downloads[i] = (gpupool_piece){near, far, size};
    }
    check_round_trip(write_scattered, read_scattered);
}

/* ---- Many live allocations ---- */

static void **live;
static size_t live_count;

static size_t random_size(void)
{
    return 256 * (1 + random_below(16));
}

static void populate(uint64_t count)
{
    size_t sizes[LARGEST_BATCH];
    MUST(!live);
    live = must_allocate(count * sizeof *live);
    for (size_t batch; (batch = min_u64(count - live_count, LARGEST_BATCH)); live_count += batch) {
        for (size_t i = 0; i < batch; i++)
            sizes[i] = random_size();
        ok(gpupool_alloc_many(lease, sizes, batch, NULL, live + live_count));
    }
}

static void replace_any(void)
{
    void **block = &live[random_below(live_count)];
    ok(gpupool_free(client, *block));
    ok(gpupool_alloc(lease, random_size(), NULL, block));
}

static void read_any(void)
{
    uint64_t word;
    ok(gpupool_read(client, &word, live[random_below(live_count)], sizeof word));
}

TIMED(allocate_and_free)
TIMED(write_fresh)
TIMED(copy_all)
TIMED(write_scattered)
TIMED(read_scattered)
TIMED(cycle)
TIMED(replace_any)
TIMED(read_any)
PACED(allocate_and_free)

int main(void)
{
    gpupool_options patient = {.struct_size = sizeof patient, .timeout_ms = 300000};
    ok(gpupool_connect(NULL, &patient, &client));
    ok(gpupool_lease_acquire(client, 0, NULL, &lease));
    struct verb more[] = {
        {"allocate_and_free", time_allocate_and_free},
        {"singles", time_singles},
        {"batch", time_batch},
        {"warm", warm},
        {"write_fresh", time_write_fresh},
        {"check_fresh", check_fresh},
        {"prepare_second", prepare_second},
        {"copy", time_copy_all},
        {"scatter", scatter},
        {"write_scattered", time_write_scattered},
        {"read_scattered", time_read_scattered},
        {"cycle", time_cycle},
        {"churn", pace_allocate_and_free},
        {"populate", populate},
        {"replace_any", time_replace_any},
        {"read_any", time_read_any},
        {0},
    };
    contender_serve((struct contender){allocate_device, stats, write_all, read_all}, more);
    gpupool_disconnect(client);
}
