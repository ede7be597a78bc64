/* What a caller asks an allocation to be, and the checks that turn that into the ledger's spec. */
#pragma once

#include "server/core/ledger.h"

struct spec_request {
    uint64_t size_bytes, alignment, element_size;
    uint32_t heap_number;
    bool is_mappable;
    const char *label, *element_type;
};

/* Callers number the heaps from 1, and 0 stands for the default. */
gpupool_error *heap_from_number(uint32_t number, enum heap_kind *out);

/* The text is not copied. */
gpupool_error *spec_from_request(const struct spec_request *request, struct allocation_spec *out);
