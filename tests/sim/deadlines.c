/* The guarantees that are about time, on the simulator's clock. Each begins with all at rest. */
#include "tests/sim/clients.h"

#define TICK (100 * MILLISECOND)

/* With no check_step, whose lock would end the leases that the daemon has overlooked. */
static void leave_daemon_alone_until(uint64_t time)
{
    while (model.now < time) {
        pass_time(min_u64(TICK, time - model.now));
        while (thread_can_run(DEVICE_THREAD)) {
            model_advance();
            thread_run(DEVICE_THREAD);
        }
    }
}

static const struct model_lease *next_to_expire(void)
{
    const struct model_lease *next = NULL;
    EACH_LEASE (lease)
        if (lease->is_live && (!next || lease->deadline < next->deadline))
            next = lease;
    return next;
}

/* These two take the bare mutex, since device_enter would expire leases itself. */
static bool is_reclaimed(uint64_t lease_id)
{
    uv_mutex_lock(&world.device->lock);
    bool is_gone = !lease_find(&world.device->ledger, ALL_TENANTS, lease_id) &&
                   !device_has_backlog(world.device);
    uv_mutex_unlock(&world.device->lock);
    return is_gone;
}

static bool is_available(void)
{
    uv_mutex_lock(&world.device->lock);
    bool has_no_reason = *device_unavailable_reason(world.device) == '\0';
    uv_mutex_unlock(&world.device->lock);
    return has_no_reason;
}

void expect_timely_expiry(void)
{
    for (const struct model_lease *lease = next_to_expire(); lease; lease = next_to_expire()) {
        uint64_t id = lease->id;
        leave_daemon_alone_until(lease->deadline + SECOND);
        if (!is_reclaimed(id))
            fail("the memory of lease %" PRIu64 " is not back a second after its TTL", id);
        check_step();
        run_threads_out();
        tally(ON_expired_in_time);
    }
}

/* The device's thread does not run meanwhile, as if it were inside the driver. */
static struct device_health hang_for(uint64_t duration)
{
    for (uint64_t end = model.now + duration; model.now < end; pass_time(TICK)) {
        model_advance();
        device_check_health(world.device);
    }
    check_step();
    return device_check_health(world.device);
}

void expect_hang_noticed(void)
{
    device_check_health(world.device);
    clock_pass(HOUR, true);
    model.now += 250 * MILLISECOND;
    EXPECT(hang_for(5 * SECOND).is_ready);

    world.is_driver_hung = true;
    struct device_health health = hang_for(24 * SECOND);
    EXPECT(!health.is_ready && health.is_live && !is_available());
    EXPECT(hang_for(2 * MINUTE).is_live);
    EXPECT(!hang_for(3 * MINUTE).is_live);
    world.is_driver_hung = false;

    run_threads_out();
    health = device_check_health(world.device);
    EXPECT(health.is_ready && health.is_live && is_available());
    tally(ON_hang_noticed);
}
