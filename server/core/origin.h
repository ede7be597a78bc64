/* Which call gave a lease an allocation. A client that never got that call's answer can find what
 * it made by this, even after the daemon has forgotten the session. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* All zero for a call outside any session. */
struct origin {
    uint64_t session_id, epoch;
};

static inline bool origins_match(struct origin a, struct origin b)
{
    return a.session_id == b.session_id && a.epoch == b.epoch;
}
