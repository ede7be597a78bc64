/* A device's UUID as text. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* "GPU-" and the like, then 8-4-4-4-12 hex digits. */
void format_uuid(char *out, size_t size, const char *prefix, const uint8_t bytes[16]);
