/* The daemon's one instance of the clock in lease_clock.h. */
#pragma once

#include <stdint.h>

/* Ticks the clock and reads it. Something must call it several times a second. */
uint64_t lease_clock_now(void);
