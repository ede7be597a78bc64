#include "server/device/sample.h"

#include "server/device/health.h"
#include "server/device/lock.h"

void device_record_sample(struct device *device, struct sample sample)
{
    INVARIANT(!device->has_thread || device_is_locked_by_its_thread(device));
    ledger_set_driver_free(&device->ledger, sample.free_bytes);
    device->ledger.activity.bar1_free_bytes = sample.bar1_free_bytes;
    device->other_processes = sample.other_processes;
}

void device_sample_free(struct device *device)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    if (device_has_failed(device))
        return;
    struct sample sample = {0};
    device_leave(device);
    gpupool_error *error = device->backend->ops->sample(device->backend, &sample);
    device_reenter(device);
    if (!error)
        device_record_sample(device, sample);
    error_free(device_note_error(device, error));
}
