#include "server/device/health.h"

#include "common/service/log.h"
#include "common/units.h"
#include "server/device/lock.h"

/* A thread that makes no progress for so long makes its device unavailable, and then not live. */
#define HUNG_AFTER (15 * SECOND)
#define HOPELESS_AFTER (5 * MINUTE)

/* On the lease clock, so a pause of the whole daemon is no hang. */
static uint64_t longest_stall(struct device *device)
{
    INVARIANT(device_is_locked(device));
    uint64_t now = device->ledger.now, longest = progress_stall_time(&device->progress, now);
    for (size_t i = 0; i < WORKER_COUNT; i++)
        longest = max_u64(longest, progress_stall_time(&device->workers.threads[i].progress, now));
    return longest;
}

static enum hang hang_after(uint64_t stall)
{
    if (stall >= HOPELESS_AFTER)
        return HANG_HOPELESS;
    if (stall >= HUNG_AFTER)
        return HANG_PRESENT;
    return HANG_NONE;
}

static void log_hang(uint32_t index, enum hang hang)
{
    if (hang == HANG_NONE)
        log_info("device %u is ready again, since the driver has answered", index);
    else if (hang == HANG_PRESENT)
        log_error("device %u is not ready: a call of the driver has hung for %s; its leases stay",
                  index, format_duration(HUNG_AFTER).text);
    else
        log_error("device %u fails liveness: a call of the driver has hung for %s", index,
                  format_duration(HOPELESS_AFTER).text);
}

/* While it hangs, its keys go to other devices, so that no batch waits for it. */
static void weigh_cache(struct device *device)
{
    struct ledger *ledger = &device->ledger;
    bool is_available = *device_unavailable_reason(device) == '\0';
    ledger->activity.cache_limit_bytes = is_available ? ledger->config.cache_bytes : 0;
    device->cache_weight = ledger->activity.cache_limit_bytes;
}

struct device_health device_check_health(struct device *device)
{
    device_enter(device);
    enum hang before = device->hang, hang = hang_after(longest_stall(device));
    device->hang = hang;
    weigh_cache(device);
    struct device_health health = {
        .is_ready = *device_unavailable_reason(device) == '\0',
        .is_live = !device->has_failed_in_service && hang != HANG_HOPELESS,
    };
    device_leave(device);
    if (hang != before)
        log_hang(device->config.index, hang);
    return health;
}

const char *device_unavailable_reason(const struct device *device)
{
    INVARIANT(device_is_locked(device));
    if (device_has_failed(device) || device->hang == HANG_NONE)
        return device->ledger.failure;
    return "a call of the driver hangs; the device keeps its leases, and recovers if that returns";
}

gpupool_error *device_note_error(struct device *device, gpupool_error *error)
{
    INVARIANT(device_is_locked(device));
    if (error_is(error, STATUS_DEVICE_FAILED) && !device_has_failed(device)) {
        log_error("device %u has failed and its leases are lost; restart the daemon: %s",
                  device->config.index, error->message);
        ledger_fail(&device->ledger, error->message);
        device->has_failed_in_service = true;
        weigh_cache(device);
    }
    return error;
}
