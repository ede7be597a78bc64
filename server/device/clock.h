#pragma once

#include <stdint.h>

/* Ticks the daemon's one lease clock and reads it. Something must call it several times a second.
 */
uint64_t lease_clock_now(void);
