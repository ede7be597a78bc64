/* A chart on stdout of two sizes over time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { CHART_COLUMNS = 60 };

struct series {
    const char *name;
    uint64_t bytes[CHART_COLUMNS];
};

/* Draws the first `count` columns. Where both series reach, the solid one covers the shaded one. */
void chart_print(const struct series *solid, const struct series *shaded, size_t count);
