/* gpupool bench: what one client gets from each device, one call at a time. */
#include <stdlib.h>
#include <string.h>

#include "client/cli/cli.h"
#include "client/cli/interrupt.h"

#define DEFAULT_COPY_BYTES (256 * MIB)
#define PIECE_OF_SCATTER_BYTES (64 * KIB)
/* Each measure stops at its count of samples or after this long, whichever comes first. */
#define MEASURE_TIME SECOND
enum { MAX_SAMPLES = 2000, MAX_COPIES = 7, PATIENCE_SECONDS = 3 };

struct bench {
    gpupool_client *client;
    size_t device;
    gpupool_lease *lease;
    char *host;
    void *block;
    size_t size_bytes;
    gpupool_piece *pieces;
};

static gpupool_error *get_stats(struct bench *bench)
{
    gpupool_memory_stats stats = {.struct_size = sizeof stats};
    return gpupool_get_memory_stats(bench->client, bench->device, &stats);
}

static gpupool_error *allocate_and_free(struct bench *bench)
{
    void *block = NULL;
    TRY(gpupool_alloc(bench->lease, 4096, NULL, &block));
    return gpupool_free(bench->client, block);
}

static gpupool_error *write_whole(struct bench *bench)
{
    return gpupool_write(bench->client, bench->block, bench->host, bench->size_bytes);
}

static gpupool_error *read_whole(struct bench *bench)
{
    return gpupool_read(bench->client, bench->host, bench->block, bench->size_bytes);
}

/* From the last piece to the first, so that no two follow each other. */
static gpupool_error *scatter(struct bench *bench, bool writes)
{
    gpupool_transfer *transfer = NULL;
    size_t count = 0;
    for (size_t end = bench->size_bytes, size; end; end -= size) {
        size = min_u64(end, PIECE_OF_SCATTER_BYTES);
        char *host = bench->host + end - size, *device = (char *)bench->block + end - size;
        bench->pieces[count++] =
            (gpupool_piece){writes ? device : host, writes ? host : device, size};
    }
    TRY((writes ? gpupool_write_async : gpupool_read_async)(bench->client, bench->pieces, count,
                                                            &transfer));
    return gpupool_transfer_finish(transfer);
}

static gpupool_error *write_scattered(struct bench *bench)
{
    return scatter(bench, true);
}

static gpupool_error *read_scattered(struct bench *bench)
{
    return scatter(bench, false);
}

static const struct measure {
    const char *name;
    gpupool_error *(*run)(struct bench *bench);
    bool is_copy;
} measures[] = {
    {"memory_stats", get_stats, false},
    {"allocate_and_free", allocate_and_free, false},
    {"write", write_whole, true},
    {"read", read_whole, true},
    {"scattered_write", write_scattered, true},
    {"scattered_read", read_scattered, true},
};

static int compare_times(const void *a, const void *b)
{
    return compare_u64(*(const uint64_t *)a, *(const uint64_t *)b);
}

static void show(struct cli *cli, const gpupool_device_properties *device,
                 const struct measure *measure, uint64_t size_bytes, uint64_t *times, size_t count)
{
    qsort(times, count, sizeof *times, compare_times);
    uint64_t median_ns = times[(count - 1) / 2], slow_ns = times[count * 99 / 100];
    double median = (double)median_ns / SECOND, slow = (double)slow_ns / SECOND;
    if (cli->json) {
        json_t *item = output_item(device->server);
        set_text(item, "device", device->uuid);
        set_text(item, "measure", measure->name);
        set_number(item, "size_bytes", size_bytes);
        set_number(item, "samples", count);
        json_object_set_new(item, "median", json_real(median));
        json_object_set_new(item, "p99", json_real(slow));
        set_number(item, "bytes_per_second", (uint64_t)((double)size_bytes / median));
        output_json(cli, item);
        return;
    }
    output_begin_row(cli, device->server);
    table_cell(&cli->table, "%u", device->index);
    table_cell(&cli->table, "%s", measure->name);
    table_cell(&cli->table, "%.3fms", 1000 * median);
    table_cell(&cli->table, "%.3fms", 1000 * slow);
    if (measure->is_copy)
        table_cell(&cli->table, "%s/s", format_size((uint64_t)((double)size_bytes / median)).text);
    else
        table_cell(&cli->table, "%s/s", format_count((uint64_t)(1 / median)).text);
}

/* The first run is not counted: it connects, and touches the pages. */
static gpupool_error *take(struct cli *cli, struct bench *bench,
                           const gpupool_device_properties *device, const struct measure *measure)
{
    uint64_t times[MAX_SAMPLES];
    size_t count = 0;
    TRY(measure->run(bench));
    for (uint64_t now = monotonic_ns(), end = now + MEASURE_TIME;
         count == 0 || (now < end && count < (measure->is_copy ? MAX_COPIES : MAX_SAMPLES));) {
        TRY(interrupt_check());
        TRY(measure->run(bench));
        times[count] = max_u64(monotonic_ns() - now, 1);
        now += times[count++];
    }
    show(cli, device, measure, measure->is_copy ? bench->size_bytes : 0, times, count);
    return NULL;
}

static gpupool_error *take_all(struct cli *cli, struct bench *bench,
                               const gpupool_device_properties *device)
{
    gpupool_alloc_options options = {.struct_size = sizeof options, .label = "gpupool bench"};
    TRY(gpupool_lease_acquire(bench->client, bench->device, NULL, &bench->lease));
    TRY(gpupool_alloc(bench->lease, bench->size_bytes, &options, &bench->block));
    bench->host = memset(or_exit(malloc(bench->size_bytes)), 1, bench->size_bytes);
    bench->pieces =
        or_exit(calloc(bench->size_bytes / PIECE_OF_SCATTER_BYTES + 1, sizeof *bench->pieces));
    for (size_t i = 0; i < COUNT_OF(measures); i++)
        TRY(take(cli, bench, device, &measures[i]));
    return NULL;
}

static gpupool_error *bench_device(struct cli *cli, const gpupool_server_info *server,
                                   const gpupool_device_info *device)
{
    (void)server;
    /* It leaves most of a small device, or a small quota, to others. */
    uint64_t room = min_u64(device->stats->largest_block_bytes, device->stats->allowance_bytes);
    struct bench bench = {
        .client = cli->client,
        .device = device->device,
        .size_bytes = cli->size_bytes
                          ? cli->size_bytes
                          : min_u64(DEFAULT_COPY_BYTES, max_u64(round_down(room / 4, MIB), MIB))};
    gpupool_error *error = interrupt_check();
    if (!error)
        error = take_all(cli, &bench, device->properties);
    free(bench.host);
    free(bench.pieces);
    return error_first(error, gpupool_lease_release(bench.lease));
}

void run_bench(struct cli *cli)
{
    interrupt_catch(PATIENCE_SECONDS);
    output_begin(cli, "measures");
    for_each_device(cli, (const char *[]){"DEVICE", "MEASURE", "MEDIAN", "P99", "RATE", NULL},
                    bench_device);
}
