#include "server/node/specs.h"

#include "server/base/field_checks.h"

gpupool_error *heap_from_number(uint32_t number, enum heap_kind *out)
{
    if (number > HEAP_COUNT)
        return error_new(STATUS_INVALID_ARGUMENT, "there is no heap number %d", (int)number);
    *out = number ? (enum heap_kind)(number - 1) : HEAP_DEVICE;
    return NULL;
}

gpupool_error *spec_from_request(const struct spec_request *request, struct allocation_spec *out)
{
    uint64_t size_bytes = request->size_bytes, alignment = request->alignment;
    if (size_bytes == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "an allocation's size must not be zero");
    if (size_bytes > MAX_SIZE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a size of %" PRIu64
                         " bytes is too large for any device; did it overflow?",
                         size_bytes);
    if (alignment && (!is_power_of_two(alignment) || alignment > MAX_ALIGNMENT))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "an alignment of %" PRIu64 " is not a power of two up to 2MiB", alignment);
    TRY(check_text("an allocation's label", request->label, MAX_LABEL_BYTES));
    TRY(check_text("an allocation's element_type", request->element_type, MAX_LABEL_BYTES));
    if (request->element_size && size_bytes % request->element_size)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "%" PRIu64 " bytes are not a whole number of elements of %" PRIu64,
                         size_bytes, request->element_size);
    *out = (struct allocation_spec){.size_bytes = size_bytes,
                                    .alignment = max_u64(alignment, BLOCK_UNIT_BYTES),
                                    .element_size = request->element_size,
                                    .is_mappable = request->is_mappable,
                                    .label = request->label,
                                    .element_type = request->element_type};
    return heap_from_number(request->heap_number, &out->heap);
}
