#include "common/rpc/direct/spin.h"

#include "common/environment.h"

enum { MAX_PENALTY = 255 };

gpupool_error *spin_read_setting(bool *out_is_allowed)
{
    *out_is_allowed = true;
    return environment_read_switch("GPUPOOL_SPIN", out_is_allowed);
}

bool spin_until(struct spin *spin, bool (*is_ready)(void *state), void *state)
{
    if (!spin->is_allowed)
        return false;
    spin->began_at = monotonic_ns();
    if (spin->waits_to_skip > 0) {
        spin->waits_to_skip--;
        return false;
    }
    uint64_t deadline = spin->began_at + SPIN_TIME;
    do {
        if (is_ready(state)) {
            spin->penalty /= 2;
            return true;
        }
    } while (monotonic_ns() < deadline);
    spin->penalty = (unsigned)min_u64(2 * spin->penalty + 1, MAX_PENALTY);
    spin->waits_to_skip = spin->penalty;
    return false;
}

void spin_note_waking(struct spin *spin)
{
    if (spin->is_allowed && monotonic_ns() - spin->began_at > LONG_WAIT)
        spin->waits_to_skip = (unsigned)max_u64(spin->waits_to_skip, WAITS_AFTER_LONG_ONE);
}
