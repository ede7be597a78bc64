/* gpupool replay: runs a trace on one device through the clika_rt table, as a runtime would. */
#include <gpupool/clika_rt.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/commands/replay/chart.h"
#include "client/cli/commands/replay/trace.h"
#include "client/cli/support/command.h"
#include "client/cli/support/json.h"
#include "client/cli/support/progress.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

enum { END_BYTES = 16, SAMPLES_PER_COLUMN = 4 };

/* All zero is a block that is not allocated now. */
struct block {
    char *pointer;
    uint64_t size_bytes;
};

/* There is one replay in a process, as there is one clika_rt table. */
static struct replay {
    const clika_rt_api *rt;
    clika_rt_device device; /* NULL until a device has been chosen. */
    bool verify;
    struct trace trace;
    struct block *blocks; /* By their numbers in the trace. */

    uint64_t live_bytes, peak_reserved_bytes, elapsed;
    size_t column_count;
    struct series live, reserved; /* The highest figures within each column of the chart. */
} replay;

static volatile sig_atomic_t wants_to_stop;

/* Turns an error of the table into one of the library, and frees it. */
static gpupool_error *from_rt(clika_rt_error *error)
{
    if (!error)
        return NULL;
    gpupool_error *copy = error_new((enum status)replay.rt->error_status(error), "%s",
                                    replay.rt->error_message(error));
    replay.rt->error_free(error);
    return copy;
}

/* ---- --verify ---- */

enum stage { STAGE_NEW, STAGE_WRITTEN };

/* No byte is zero, and the bytes differ from block to block and from offset to offset. */
static void make_pattern(uint8_t *out, size_t block, uint64_t offset, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        uint64_t mixed = ((block + 1) * UINT64_C(0x9E3779B97F4A7C15)) ^ (offset + i);
        out[i] = (uint8_t)((mixed * UINT64_C(0xD6E8FEB86659FD93) >> 32) % 255 + 1);
    }
}

static gpupool_error *verification_failed(uint64_t offset, const char *what)
{
    return error_new(STATUS_INTERNAL, "verification failed: at offset %" PRIu64 " %s", offset,
                     what);
}

/* A new end must be zero, and is then written. A written one must be unchanged. */
static gpupool_error *verify_end(size_t block, uint64_t offset, size_t size, enum stage stage)
{
    static const uint8_t zeros[2 * END_BYTES];
    uint8_t found[2 * END_BYTES], pattern[2 * END_BYTES];
    char *pointer = replay.blocks[block].pointer + offset;
    INVARIANT(size <= sizeof found);
    make_pattern(pattern, block, offset, size);
    TRY(from_rt(replay.rt->copy_to_host(found, pointer, size)));
    if (stage == STAGE_WRITTEN) {
        if (memcmp(found, pattern, size) != 0)
            return verification_failed(offset, "a block has changed");
        return NULL;
    }
    if (memcmp(found, zeros, size) != 0)
        return verification_failed(offset, "a new block is not zero");
    return from_rt(replay.rt->copy_to_device(pointer, pattern, size));
}

static gpupool_error *verify_block(size_t block, enum stage stage)
{
    uint64_t size = replay.blocks[block].size_bytes;
    if (!replay.verify || size == 0)
        return NULL;
    if (size <= UINT64_C(2) * END_BYTES)
        return verify_end(block, 0, size, stage);
    TRY(verify_end(block, 0, END_BYTES, stage));
    return verify_end(block, size - END_BYTES, END_BYTES, stage);
}

/* ---- Running ---- */

static gpupool_error *free_block(size_t block)
{
    struct block *live = &replay.blocks[block];
    TRY(verify_block(block, STAGE_WRITTEN));
    char *pointer = live->pointer;
    SUBTRACT(replay.live_bytes, live->size_bytes);
    *live = (struct block){0};
    return from_rt(replay.rt->deallocate(pointer));
}

static gpupool_error *run_event(const struct trace_event *event)
{
    if (wants_to_stop)
        return error_new(STATUS_INTERNAL, "interrupted");
    if (event->is_free)
        return free_block(event->block);
    INVARIANT(!replay.blocks[event->block].pointer);
    void *pointer = NULL;
    TRY(from_rt(replay.rt->allocate(replay.device, event->size_bytes, &pointer)));
    replay.blocks[event->block] = (struct block){pointer, event->size_bytes};
    replay.live_bytes += event->size_bytes;
    return verify_block(event->block, STAGE_NEW);
}

static gpupool_error *sample(size_t column, uint64_t earlier_peak)
{
    clika_rt_memory_stats stats;
    TRY(from_rt(replay.rt->memory_stats(replay.device, &stats)));
    replay.reserved.bytes[column] = max_u64(replay.reserved.bytes[column], stats.reserved_bytes);
    /* The server's own peak is exact, but is this replay's only if this replay raised it. */
    uint64_t peak = stats.reserved_bytes;
    if (stats.peak_reserved_bytes > earlier_peak)
        peak = stats.peak_reserved_bytes;
    replay.peak_reserved_bytes = max_u64(replay.peak_reserved_bytes, peak);
    return NULL;
}

static gpupool_error *run_trace(const char *path, uint64_t earlier_peak)
{
    size_t count = replay.trace.event_count;
    replay.column_count = min_u64(count, CHART_COLUMNS);
    size_t sample_count = replay.column_count * SAMPLES_PER_COLUMN;
    struct progress progress = {0};
    gpupool_error *error = NULL;
    uint64_t started_at = monotonic_ns();
    for (size_t i = 0; i < count && !error; i++) {
        const struct trace_event *event = &replay.trace.events[i];
        size_t column = i * replay.column_count / count;
        error = error_wrap(run_event(event), "%s: line %zu", path, event->line);
        replay.live.bytes[column] = max_u64(replay.live.bytes[column], replay.live_bytes);
        bool is_sample_due = i * sample_count / count != (i + 1) * sample_count / count;
        if (!error && is_sample_due)
            error = sample(column, earlier_peak);
        progress_update(&progress, i + 1, count, "events");
    }
    replay.elapsed = monotonic_ns() - started_at;
    progress_clear(&progress);

    /* After an error the table's own release at exit frees the rest, in one call. */
    for (size_t block = 0; block < replay.trace.block_count && !error; block++)
        if (replay.blocks[block].pointer)
            error = error_wrap(free_block(block), "%s: after the last line", path);
    return error;
}

static void report(struct cli *cli, const gpupool_device_properties *device)
{
    const struct trace *trace = &replay.trace;
    double seconds = (double)max_u64(replay.elapsed, 1) / SECOND;
    double ratio = 0;
    if (replay.peak_reserved_bytes)
        ratio = (double)trace->peak_live_bytes / (double)replay.peak_reserved_bytes;
    if (cli->output.is_json) {
        json_t *item = output_item(device->server);
        set_text(item, "device", device->uuid);
        set_text(item, "trace", cli->options.operands.items[0]);
        set_number(item, "events", trace->event_count);
        set_number(item, "allocations", trace->block_count);
        set_number(item, "frees", trace->event_count - trace->block_count);
        set_number(item, "peak_live_bytes", trace->peak_live_bytes);
        set_number(item, "peak_reserved_bytes", replay.peak_reserved_bytes);
        json_object_set_new(item, "efficiency", json_real(ratio));
        json_object_set_new(item, "duration", json_real(seconds));
        json_object_set_new(item, "events_per_second",
                            json_real((double)trace->event_count / seconds));
        set_flag(item, "verified", replay.verify);
        output_json(&cli->output, item);
        return;
    }
    output_count_item(&cli->output);
    (void)fputs("device         ", stdout);
    text_print_safely(stdout, device->name);
    printf("\nevents         %s (%s allocations) in %s, %s a second\n",
           format_count(trace->event_count).text, format_count(trace->block_count).text,
           format_duration(replay.elapsed).text,
           format_count((uint64_t)((double)trace->event_count / seconds)).text);
    printf("peak live      %s\n", format_size(trace->peak_live_bytes).text);
    printf("peak reserved  %s\n", format_size(replay.peak_reserved_bytes).text);
    printf("live/reserved  %.1f%%\n", 100 * ratio);
    if (replay.verify)
        puts("verified       both ends of every block began as zero and kept their bytes");
    putchar('\n');
    chart_print(&replay.live, &replay.reserved, replay.column_count);
}

/* Replays on the device that --device names, or else on the first that works. The table numbers
 * devices by itself, so it is given only this server. It then follows the server's own list. */
static gpupool_error *replay_on(struct visit *visit)
{
    struct cli *cli = visit->cli;
    const gpupool_device_info *device = visit->device;
    if (replay.device || (!cli->options.device && device->properties->unavailable_reason[0]))
        return NULL;
    setenv("GPUPOOL_SERVERS", visit->server->server, 1);
    if (*visit->server->dns_name && !text_from_environment("GPUPOOL_TLS_SERVER_NAME"))
        setenv("GPUPOOL_TLS_SERVER_NAME", visit->server->dns_name, 1);
    if (cli->options.timeout) {
        char *timeout = text_of("%" PRIu64 "ms", cli->options.timeout / MILLISECOND);
        setenv("GPUPOOL_TIMEOUT", timeout, 1);
        free(timeout);
    }
    size_t position = 0;
    while (visit->server->devices[position] != device)
        position++;
    TRY(from_rt(replay.rt->device_at(position, &replay.device)));
    TRY(run_trace(cli->options.operands.items[0], device->stats->peak_reserved_bytes));
    report(cli, device->properties);
    return NULL;
}

static void on_interrupt(int number)
{
    (void)number;
    wants_to_stop = 1;
}

static int run_replay(struct cli *cli)
{
    /* The first signal stops the replay so that its memory is freed; a second one kills. */
    struct sigaction action = {.sa_handler = on_interrupt, .sa_flags = (int)SA_RESETHAND};
    replay = (struct replay){.rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION),
                             .verify = cli->options.verify,
                             .live.name = "live",
                             .reserved.name = "reserved"};
    output_begin(&cli->output, "replays");
    gpupool_error *error = trace_load(cli->options.operands.items[0], &replay.trace);
    if (!error) {
        replay.blocks = or_exit(calloc(replay.trace.block_count, sizeof *replay.blocks));
        sigaction(SIGINT, &action, NULL);
        sigaction(SIGTERM, &action, NULL);
        for_each_device(cli, replay_on, NULL);
        if (!replay.device && !cli->output.has_failed)
            error = no_available_device();
    }
    output_failure(&cli->output, error);
    free(replay.trace.events);
    free(replay.blocks);
    return output_end(&cli->output);
}

const struct command replay_command = {
    .name = "replay",
    .summary = "run a recorded workload on a device",
    .flags = TAKES(DEVICE) | TAKES(VERIFY),
    .operands = {"TRACE"},
    .completion = "FILE",
    .run = run_replay,
};
