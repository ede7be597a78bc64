/* A device's UUID as text. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* "GPU-" and the like, then 8-4-4-4-12 hex digits. */
void format_uuid(char *out, size_t size, const char *prefix, const uint8_t bytes[16]);

/* The UUID of a GPU of gpupoold --simulate ends with this many zero bytes, which read as below. */
enum { SIMULATED_UUID_ZEROS = 6 };
#define SIMULATED_UUID_END "-000000000000"
