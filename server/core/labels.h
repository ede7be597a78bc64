/* A lease's labels: one block of memory, sorted by key. Events, names and mappings refer to them
 * too, and the device's lock guards the count. */
#pragma once

#include <stddef.h>

struct label {
    const char *key, *value;
};

struct labels {
    size_t references, count;
    struct label items[];
};

/* Copies the items. Of two with one key the later counts. NULL without host memory. */
struct labels *labels_new(const struct label *items, size_t count);

/* NULL if the key is absent. */
const char *labels_get(const struct labels *labels, const char *key);

/* "key=value,...", cut to fit. */
void labels_describe(const struct labels *labels, char *out, size_t size);
/* Both take NULL. */
struct labels *labels_retain(struct labels *labels);
void labels_drop(struct labels *labels);
