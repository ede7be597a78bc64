#include "common/uuid.h"

#include <stdbool.h>
#include <stdio.h>

void format_uuid(char *out, size_t size, const char *prefix, const uint8_t bytes[16])
{
    size_t used = (size_t)snprintf(out, size, "%s", prefix);
    for (int i = 0; i < 16 && used < size; i++) {
        bool starts_group = i == 4 || i == 6 || i == 8 || i == 10;
        used +=
            (size_t)snprintf(out + used, size - used, starts_group ? "-%02x" : "%02x", bytes[i]);
    }
}
