#include "client/src/base/struct_size.h"

#include <gpupool/gpupool.h>
#include <string.h>

#include "common/text.h"

/* A larger struct_size is surely uninitialised. */
enum { MAX_STRUCT_BYTES = 16384 };

static size_t declared_size(const void *structure)
{
    return *(const size_t *)structure;
}

gpupool_error *check_result(const void *result)
{
    size_t size = declared_size(result);
    if (size < sizeof size || size > MAX_STRUCT_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "struct_size is %zu; set it to the size of the struct", size);
    return NULL;
}

gpupool_error *read_options(const void *options, void *out, size_t size)
{
    memset(out, 0, size);
    if (!options)
        return NULL;
    TRY(check_result(options));
    for (size_t i = size; i < declared_size(options); i++)
        if (((const char *)options)[i])
            return error_new(STATUS_UNSUPPORTED,
                             "an option is set that libgpupool " GPUPOOL_VERSION " does not have");
    memcpy(out, options, min_u64(size, declared_size(options)));
    return NULL;
}

void write_result(void *result, const void *value, size_t size)
{
    size_t declared = declared_size(result), skipped = sizeof declared;
    INVARIANT(declared >= skipped);
    memset((char *)result + skipped, 0, declared - skipped);
    memcpy((char *)result + skipped, (const char *)value + skipped,
           min_u64(size, declared) - skipped);
}

bool write_string(const char *text, char *buffer, size_t *size)
{
    size_t room = *size;
    *size = strlen(text) + 1;
    if (buffer && room)
        text_copy(buffer, min_u64(room, *size), text);
    return !buffer || room >= *size;
}
