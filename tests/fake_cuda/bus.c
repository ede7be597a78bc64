/* FAKE_CUDA_BUS, such as 12GB, is what each GPU's bus carries in a second, each way. A copy between
 * the host and the GPU then takes its turn on the bus, and whoever waits for it sleeps until its
 * modelled end. The bus is one process's own. Without the setting, copies take no modelled time. */
#include <errno.h>
#include <stdlib.h>

#include "common/text.h"
#include "common/units.h"
#include "tests/fake_cuda/fake.h"

static uint64_t free_at[MAX_GPUS][2];
static _Thread_local uint64_t awaited_end, owed_ns;

static uint64_t bytes_per_second(void)
{
    static uint64_t rate;
    static bool is_known;
    if (is_known)
        return rate;
    const char *wanted = text_from_environment("FAKE_CUDA_BUS");
    if (wanted && (parse_size(wanted, &rate) || rate == 0)) {
        machine_report("FAKE_CUDA_BUS is not a size for each second, such as 12GB");
        _Exit(2);
    }
    is_known = true;
    return rate;
}

uint64_t bus_book(int gpu, bool is_upload, uint64_t size, uint64_t not_before)
{
    if (!bytes_per_second())
        return 0;
    uint64_t *lane = &free_at[gpu][is_upload];
    *lane = max_u64(max_u64(*lane, not_before), monotonic_ns()) +
            (uint64_t)((double)size * (double)SECOND / (double)bytes_per_second());
    return *lane;
}

/* The wait is fixed before the bytes move. Were the fake's own memcpy to count as time on the bus,
 * a caller that overlaps nothing would seem to. */
void bus_await(uint64_t end)
{
    if (end <= awaited_end)
        return;
    owed_ns += subtract_floor(end, max_u64(awaited_end, monotonic_ns()));
    awaited_end = end;
}

void bus_sleep(void)
{
    struct timespec left = {(time_t)(owed_ns / SECOND), (long)(owed_ns % SECOND)};
    while (owed_ns && nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
    awaited_end = 0;
    owed_ns = 0;
}
