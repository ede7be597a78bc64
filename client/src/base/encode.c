#include "client/src/base/encode.h"

PbAllocationSpec encode_spec(size_t size, const gpupool_alloc_options *options)
{
    PbAllocationSpec spec = pb_allocation_spec();
    spec.size_bytes = size;
    spec.alignment = options->alignment;
    spec.label = (char *)options->label;
    spec.heap = encode_heap(options->heap);
    spec.element_type = (char *)options->element_type;
    spec.element_size = options->element_size;
    spec.mappable = options->mappable || options->mapped;
    return spec;
}

PbAllocation allocation_from_spec(const PbAllocationSpec *spec, uint64_t id)
{
    PbAllocation allocation = pb_allocation();
    allocation.id = id;
    allocation.size_bytes = spec->size_bytes;
    allocation.alignment = max_u64(spec->alignment, BLOCK_UNIT_BYTES);
    allocation.heap = spec->heap ? spec->heap : (PbHeap)GPUPOOL_HEAP_DEVICE;
    allocation.label = spec->label ? spec->label : "";
    allocation.element_type = spec->element_type ? spec->element_type : "";
    allocation.element_size = spec->element_size;
    allocation.mappable = spec->mappable;
    return allocation;
}
