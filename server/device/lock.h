/* A device's lock, which is the only way to its ledger. */
#pragma once

#include "server/device/state.h"

void device_lock_init(struct device *device);
void device_lock_destroy(struct device *device);

/* Takes the lock and expires leases: it brings the ledger up to the lease clock, which ends every
 * lease, lingering name and usage report that has run out. So a pointer to a lease or a name from
 * before the call may dangle after it. Look those up again by id. */
struct ledger *device_enter(struct device *device);

/* Enters after all threads that are waiting for the lock now. A mutex is not fair, so a thread
 * that drops it often but briefly would otherwise shut them out for as long as it has work. */
void device_reenter(struct device *device);

/* Drops the lock, and wakes the device's thread if that has a job to run or memory to reclaim. */
void device_leave(struct device *device);

/* Drops the lock until the device's thread is woken or `timeout` has passed, and then expires
 * leases as device_enter does. Only for that thread. */
void device_wait_for_work(struct device *device, uint64_t timeout);
