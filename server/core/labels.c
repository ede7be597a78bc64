#include "server/core/labels.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/invariant.h"
#include "common/text.h"

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct label *)a)->key, ((const struct label *)b)->key);
}

struct labels *labels_new(const struct label *items, size_t count)
{
    size_t size = sizeof(struct labels) + count * sizeof *items;
    for (size_t i = 0; i < count; i++)
        size += strlen(items[i].key) + strlen(items[i].value) + 2;
    struct labels *labels = malloc(size);
    if (!labels)
        return NULL;

    *labels = (struct labels){.references = 1};
    char *text = (char *)&labels->items[count];
    for (size_t i = count; i-- > 0;) {
        if (labels_get(labels, items[i].key))
            continue;
        struct label *label = &labels->items[labels->count++];
        label->key = text;
        text = stpcpy(text, items[i].key) + 1;
        label->value = text;
        text = stpcpy(text, items[i].value) + 1;
    }
    qsort(labels->items, labels->count, sizeof *items, compare_keys);
    return labels;
}

const char *labels_get(const struct labels *labels, const char *key)
{
    for (size_t i = 0; i < labels->count; i++)
        if (strcmp(labels->items[i].key, key) == 0)
            return labels->items[i].value;
    return NULL;
}

void labels_describe(const struct labels *labels, char *out, size_t size)
{
    *out = '\0';
    for (size_t i = 0, used = 0; i < labels->count && used < size; i++)
        used += (size_t)snprintf(out + used, size - used, "%s%s=%s", i ? "," : "",
                                 labels->items[i].key, labels->items[i].value);
    text_drop_partial_character(out);
}

struct labels *labels_retain(struct labels *labels)
{
    if (labels)
        labels->references++;
    return labels;
}

void labels_drop(struct labels *labels)
{
    if (!labels)
        return;
    SUBTRACT(labels->references, 1);
    if (labels->references == 0)
        free(labels);
}
