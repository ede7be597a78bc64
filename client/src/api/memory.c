/* Allocating and freeing. */
#include "client/src/api/enter.h"
#include "client/src/base/struct_size.h"
#include "client/src/memory/allocate.h"

gpupool_error *gpupool_alloc_many(gpupool_lease *lease, const size_t *sizes, size_t count,
                                  const gpupool_alloc_options *options, void **out)
{
    ENTER(lease, count == 0 || (sizes && out));
    gpupool_alloc_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    if (count > MAX_BATCH_ITEMS)
        return error_new(STATUS_INVALID_ARGUMENT, "a batch of %zu is past the limit of %d", count,
                         MAX_BATCH_ITEMS);
    return allocate_blocks(lease, sizes, count, &settings, out);
}

gpupool_error *gpupool_alloc(gpupool_lease *lease, size_t size,
                             const gpupool_alloc_options *options, void **out)
{
    ENTER(lease, out);
    return gpupool_alloc_many(lease, &size, 1, options, out);
}

gpupool_error *gpupool_alloc_array(gpupool_lease *lease, const char *label,
                                   const char *element_type, size_t element_size, size_t count,
                                   const gpupool_alloc_options *options, void **out)
{
    ENTER(lease, out);
    gpupool_alloc_options settings;
    size_t size;
    TRY(read_options(options, &settings, sizeof settings));
    if (__builtin_mul_overflow(element_size, count, &size))
        return error_new(STATUS_INVALID_ARGUMENT, "%zu elements of %zu bytes overflow a size",
                         count, element_size);
    settings.struct_size = sizeof settings;
    settings.label = label;
    settings.element_type = element_type;
    settings.element_size = element_size;
    return gpupool_alloc(lease, size, &settings, out);
}

gpupool_error *gpupool_free(gpupool_client *client, void *pointer)
{
    ENTER(client, true);
    return decrement_block(client, pointer, AT_START_OF_BLOCK);
}
