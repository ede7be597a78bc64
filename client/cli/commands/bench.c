/* gpupool bench: measures what one client gets from each device, one call at a time. */
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/command.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/json.h"
#include "client/cli/support/or_exit.h"
#include "client/cli/support/selection.h"
#include "common/units.h"

#define DEFAULT_COPY_BYTES (256 * MIB)
#define SCATTERED_PIECE_BYTES (64 * KIB)
/* Each measure stops at its count of samples or after this long, whichever comes first. */
#define MEASURE_TIME SECOND
enum { MAX_SAMPLES = 20000, SAMPLES_OF_LARGE_COPY = 7 };

struct bench {
    gpupool_client *client;
    size_t device;
    gpupool_lease *lease;
    char *host;
    void *block;
    size_t size_bytes;
    gpupool_piece *pieces;
    gpupool_transport transport;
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

/* Lists the pieces of a copy from the last to the first, so that none continues the one before it.
 * Gives their number. */
static size_t list_pieces(struct bench *bench, void *target, const void *source)
{
    size_t count = 0;
    for (size_t end = bench->size_bytes; end > 0;) {
        size_t size = min_u64(end, SCATTERED_PIECE_BYTES), start = end - size;
        bench->pieces[count++] =
            (gpupool_piece){(char *)target + start, (const char *)source + start, size};
        end = start;
    }
    return count;
}

static gpupool_error *write_scattered(struct bench *bench)
{
    gpupool_transfer *transfer = NULL;
    size_t count = list_pieces(bench, bench->block, bench->host);
    TRY(gpupool_write_async(bench->client, bench->pieces, count, &transfer));
    return gpupool_transfer_finish(transfer);
}

static gpupool_error *read_scattered(struct bench *bench)
{
    gpupool_transfer *transfer = NULL;
    size_t count = list_pieces(bench, bench->host, bench->block);
    TRY(gpupool_read_async(bench->client, bench->pieces, count, &transfer));
    return gpupool_transfer_finish(transfer);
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

static void add_time_cell(struct table *table, uint64_t ns)
{
    if (ns < MILLISECOND)
        table_cell(table, "%.2fus", (double)ns / MICROSECOND);
    else
        table_cell(table, "%.2fms", (double)ns / MILLISECOND);
}

static void show_measure(struct cli *cli, const struct bench *bench,
                         const gpupool_device_properties *device, const struct measure *measure,
                         uint64_t *times, size_t count)
{
    INVARIANT(count > 0);
    uint64_t size_bytes = measure->is_copy ? bench->size_bytes : 0;
    qsort(times, count, sizeof *times, compare_times);
    uint64_t median_ns = times[(count - 1) / 2], slow_ns = times[count * 99 / 100];
    double median = (double)median_ns / SECOND, slow = (double)slow_ns / SECOND;
    if (cli->output.is_json) {
        json_t *item = output_item(device->server);
        set_text(item, "device", device->uuid);
        set_text(item, "transport", name_of_transport(bench->transport));
        set_text(item, "measure", measure->name);
        set_number(item, "size_bytes", size_bytes);
        set_number(item, "samples", count);
        json_object_set_new(item, "median", json_real(median));
        json_object_set_new(item, "p99", json_real(slow));
        set_number(item, "bytes_per_second", (uint64_t)((double)size_bytes / median));
        output_json(&cli->output, item);
        return;
    }
    struct table *table = output_begin_row(&cli->output, device->server);
    table_cell(table, "%u", device->index);
    table_cell(table, "%s", name_of_transport(bench->transport));
    table_cell(table, "%s", measure->name);
    add_time_cell(table, median_ns);
    add_time_cell(table, slow_ns);
    if (measure->is_copy)
        table_cell(table, "%s/s", format_size((uint64_t)((double)size_bytes / median)).text);
    else
        table_cell(table, "%s/s", format_count((uint64_t)(1 / median)).text);
}

/* Small copies get more samples, since a few of them would be over before either end is awake. */
static size_t count_samples(const struct bench *bench, const struct measure *measure)
{
    if (!measure->is_copy)
        return MAX_SAMPLES;
    uint64_t copies = DEFAULT_COPY_BYTES / bench->size_bytes;
    return min_u64(max_u64(copies, SAMPLES_OF_LARGE_COPY), MAX_SAMPLES);
}

/* The first run is not counted: it connects, and touches the pages. */
static gpupool_error *measure_one(struct cli *cli, struct bench *bench,
                                  const gpupool_device_properties *device,
                                  const struct measure *measure)
{
    uint64_t times[MAX_SAMPLES];
    size_t count = 0, most = count_samples(bench, measure);
    TRY(measure->run(bench));
    uint64_t now = monotonic_ns(), end = now + MEASURE_TIME;
    do {
        TRY(interrupt_check());
        TRY(measure->run(bench));
        uint64_t elapsed = max_u64(monotonic_ns() - now, 1);
        times[count++] = elapsed;
        now += elapsed;
    } while (now < end && count < most);
    TRY(gpupool_get_transport(bench->client, bench->device, &bench->transport));
    show_measure(cli, bench, device, measure, times, count);
    return NULL;
}

static gpupool_error *measure_all(struct cli *cli, struct bench *bench,
                                  const gpupool_device_properties *device)
{
    gpupool_alloc_options options = {.struct_size = sizeof options, .label = "gpupool bench"};
    TRY(gpupool_lease_acquire(bench->client, bench->device, NULL, &bench->lease));
    TRY(gpupool_alloc(bench->lease, bench->size_bytes, &options, &bench->block));
    bench->host = or_exit(malloc(bench->size_bytes));
    memset(bench->host, 1, bench->size_bytes);
    bench->pieces =
        or_exit(calloc(bench->size_bytes / SCATTERED_PIECE_BYTES + 1, sizeof *bench->pieces));
    for (size_t i = 0; i < COUNT_OF(measures); i++)
        TRY(measure_one(cli, bench, device, &measures[i]));
    return NULL;
}

/* It leaves most of a small device, or of a small quota, to others. */
static uint64_t default_copy_bytes(const gpupool_memory_stats *stats)
{
    uint64_t room = min_u64(stats->largest_block_bytes, stats->allowance_bytes);
    return min_u64(DEFAULT_COPY_BYTES, max_u64(round_down(room / 4, MIB), MIB));
}

static gpupool_error *bench_device(struct visit *visit)
{
    struct cli *cli = visit->cli;
    struct bench bench = {.client = cli->client,
                          .device = visit->device->device,
                          .size_bytes = cli->options.size_bytes};
    if (bench.size_bytes == 0)
        bench.size_bytes = default_copy_bytes(visit->device->stats);
    TRY(interrupt_check());
    gpupool_error *error = measure_all(cli, &bench, visit->device->properties);
    free(bench.host);
    free(bench.pieces);
    return error_first(error, gpupool_lease_release(bench.lease));
}

static int run_bench(struct cli *cli)
{
    interrupt_catch();
    output_begin(&cli->output, "measures");
    output_headings(&cli->output, (const char *[]){"DEVICE", "TRANSPORT", "MEASURE", "MEDIAN",
                                                   "P99", "RATE", NULL});
    for_each_device(cli, bench_device, NULL);
    return output_end(&cli->output);
}

const struct command bench_command = {
    .name = "bench",
    .summary = "measure each device's latency and bandwidth from here",
    .flags = TAKES(DEVICE) | TAKES(SIZE),
    .run = run_bench,
};
