/* Reads nested JSON. Whatever is missing or of another type gives NULL. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <string.h>

/* The path has keys between dots, as in "metadata.uid". */
static inline json_t *json_at(const json_t *value, const char *path)
{
    size_t length = strcspn(path, ".");
    json_t *found = json_object_getn(value, path, length);
    while (path[length]) {
        path += length + 1;
        length = strcspn(path, ".");
        found = json_object_getn(found, path, length);
    }
    return found;
}

static inline const char *json_text_at(const json_t *value, const char *path)
{
    return json_string_value(json_at(value, path));
}

static inline bool json_has_text(const json_t *value, const char *path, const char *text)
{
    const char *found = json_text_at(value, path);
    return found && strcmp(found, text) == 0;
}
