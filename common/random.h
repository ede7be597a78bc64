/* Random numbers from the kernel. */
#pragma once

#include <stdint.h>

/* Unpredictable, from any thread. */
uint64_t random_u64(void);
