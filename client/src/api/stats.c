/* A device's counters: reading, watching and resetting them. */
#include <stdlib.h>
#include <string.h>

#include "client/src/api/enter.h"
#include "client/src/base/decode.h"
#include "client/src/base/encode.h"
#include "client/src/base/struct_size.h"
#include "client/src/calls/call.h"
#include "client/src/calls/transport/watch.h"
#include "client/src/fleet/ordinals.h"

static gpupool_error *fetch_stats(gpupool_client *client, size_t device, bool is_brief,
                                  PbGetMemoryStatsResponse **out)
{
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    PbGetMemoryStatsRequest request = pb_get_memory_stats_request();
    request.device = name.text;
    request.brief = is_brief;
    TRY(CALL(name.server, get_memory_stats, &request, out));
    if ((*out)->stats && (is_brief || ((*out)->extended && (*out)->cal)))
        return NULL;
    wire_free(*out);
    return bad_reply(name.server, "has no statistics");
}

static void give_stats(const PbMemoryStats *from, gpupool_memory_stats *out)
{
    gpupool_memory_stats stats;
    decode_stats(from, &stats);
    write_result(out, &stats, sizeof stats);
}

gpupool_error *gpupool_get_memory_stats(gpupool_client *client, size_t device,
                                        gpupool_memory_stats *out)
{
    ENTER(client, out);
    PbGetMemoryStatsResponse *reply = NULL;
    TRY(check_result(out));
    TRY(fetch_stats(client, device, true, &reply));
    give_stats(reply->stats, out);
    wire_free(reply);
    return NULL;
}

gpupool_error *gpupool_get_heap_stats(gpupool_client *client, size_t device, gpupool_heap heap,
                                      gpupool_heap_stats *out)
{
    ENTER(client, out);
    PbGetMemoryStatsResponse *reply = NULL;
    gpupool_heap_stats stats = {.heap = heap ? heap : GPUPOOL_HEAP_DEVICE};
    TRY(check_result(out));
    TRY(fetch_stats(client, device, false, &reply));
    for (size_t i = 0; i < reply->stats->n_heaps; i++)
        if (reply->stats->heaps[i]->heap == encode_heap(stats.heap))
            decode_heap_stats(reply->stats->heaps[i], &stats);
    write_result(out, &stats, sizeof stats);
    wire_free(reply);
    return NULL;
}

gpupool_error *gpupool_get_extended_stats(gpupool_client *client, size_t device,
                                          gpupool_extended_stats *out)
{
    ENTER(client, out);
    PbGetMemoryStatsResponse *reply = NULL;
    gpupool_extended_stats extended;
    TRY(check_result(out));
    TRY(fetch_stats(client, device, false, &reply));
    decode_extended(reply->extended, &extended);
    write_result(out, &extended, sizeof extended);
    wire_free(reply);
    return NULL;
}

/* CAL's struct_size has 32 bits, and it writes only what both sides know. */
gpupool_error *gpupool_get_cal_status(gpupool_client *client, size_t device,
                                      gpupool_cal_status *out)
{
    ENTER(client, out);
    PbGetMemoryStatsResponse *reply = NULL;
    gpupool_cal_status status;
    uint32_t size = *(const uint32_t *)out;
    if (size < sizeof size)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "struct_size is %u; set it to the size of the struct", size);
    TRY(fetch_stats(client, device, false, &reply));
    decode_cal(reply->cal, &status);
    status.struct_size = size;
    memcpy(out, &status, round_down(min_u64(size, sizeof status), sizeof size));
    wire_free(reply);
    return NULL;
}

gpupool_error *gpupool_trim(gpupool_client *client, size_t device, uint64_t *out_released_bytes)
{
    ENTER(client, true);
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    PbTrimPoolRequest request = pb_trim_pool_request();
    PbTrimPoolResponse *reply = NULL;
    request.device = name.text;
    TRY(CALL(name.server, trim_pool, &request, &reply));
    if (out_released_bytes)
        *out_released_bytes = reply->released_bytes;
    wire_free(reply);
    return NULL;
}

gpupool_error *gpupool_reset_peak_stats(gpupool_client *client, size_t device)
{
    ENTER(client, true);
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    PbResetPeakStatsRequest request = pb_reset_peak_stats_request();
    request.device = name.text;
    return CALL(name.server, reset_peak_stats, &request, NULL);
}

struct gpupool_watch {
    struct device_name device;
    uint64_t min_interval;
    struct watch_stream stream;
};

gpupool_error *gpupool_watch_open(gpupool_client *client, size_t device, uint64_t min_interval_ms,
                                  gpupool_watch **out)
{
    ENTER(client, out);
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    gpupool_watch *watch = malloc(sizeof *watch);
    if (!watch)
        return error_no_memory();
    *watch = (gpupool_watch){name, from_milliseconds(min_interval_ms), {.server = name.server}};
    *out = watch;
    return NULL;
}

gpupool_error *gpupool_watch_next(gpupool_watch *watch, uint64_t timeout_ms,
                                  gpupool_memory_stats *out)
{
    ENTER(watch, out);
    TRY(check_result(out));
    struct server *server = watch->device.server;
    TRY(server_flush_frees(server));

    PbDuration min_interval = pb_duration(watch->min_interval);
    PbWatchMemoryStatsRequest request = pb_watch_memory_stats_request();
    PbWatchMemoryStatsResponse *reply = NULL;
    request.device = watch->device.text;
    request.min_interval = &min_interval;
    uint64_t timeout = milliseconds_or(timeout_ms, server->client->timeout);
    TRY(watch_stream_next(&watch->stream, &request, timeout, &reply));
    gpupool_error *error = NULL;
    if (reply->stats)
        give_stats(reply->stats, out);
    else
        error = bad_reply(server, "has no statistics");
    wire_free(reply);
    return error;
}

void gpupool_watch_close(gpupool_watch *watch)
{
    if (watch && !rpc_is_forked())
        watch_stream_close(&watch->stream);
    free(watch);
}
