#include "server/base/field_checks.h"

#include <jansson.h>
#include <string.h>

gpupool_error *check_text(const char *what, const char *text, size_t max_bytes)
{
    size_t length = strlen(text);
    if (length > max_bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "%s has %zu bytes, and the limit is %zu", what,
                         length, max_bytes);
    if (length == 0)
        return NULL;
    json_t *decoded = json_stringn(text, length);
    if (!decoded)
        return error_new(STATUS_INVALID_ARGUMENT, "%s is not valid UTF-8", what);
    json_decref(decoded);
    return NULL;
}

gpupool_error *check_count(const char *what, size_t count, size_t most)
{
    if (count > most)
        return error_new(STATUS_INVALID_ARGUMENT, "the request has %zu %s, and the limit is %zu",
                         count, what, most);
    return NULL;
}
