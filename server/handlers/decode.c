#include "server/handlers/decode.h"

struct spec_request decode_spec(const PbAllocationSpec *spec)
{
    return (struct spec_request){.size_bytes = spec->size_bytes,
                                 .alignment = spec->alignment,
                                 .element_size = spec->element_size,
                                 .heap_number = (uint32_t)spec->heap,
                                 .is_mappable = spec->mappable,
                                 .label = spec->label,
                                 .element_type = spec->element_type};
}

static bool read_range(const void *items, size_t index, struct range_request *out)
{
    const PbRange *range = ((PbRange *const *)items)[index];
    if (!range)
        return false;
    *out = (struct range_request){.lease_id = range->lease_id,
                                  .allocation_id = range->allocation_id,
                                  .offset = range->offset,
                                  .size_bytes = range->size_bytes};
    return true;
}

struct range_list decode_ranges(PbRange *const *ranges, size_t count)
{
    return (struct range_list){.items = ranges, .count = count, .read = read_range};
}
