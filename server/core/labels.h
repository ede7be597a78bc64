/* A lease's labels: one block of memory, sorted by key, freed with free(). */
#pragma once

#include <stddef.h>

struct label {
    const char *key, *value;
};

struct labels {
    size_t count;
    struct label items[];
};

/* Copies the items. Of two with one key the later counts. NULL without host memory. */
struct labels *labels_new(const struct label *items, size_t count);

/* NULL if the key is absent. */
const char *labels_get(const struct labels *labels, const char *key);
