/* The functions through which PyTorch takes segments from a lease. */
#pragma once

#include "client/python/native/owner.h"

/* PyTorch passes an allocator no context, so each lease in use needs a function of its own. */
enum { ALLOCATOR_SLOT_COUNT = 64 };

struct allocator_slot;

/* Makes gpupool_torch_alloc_INDEX draw on the lease, which must last until it is unbound. */
struct allocator_slot *allocator_bind(size_t index, struct owner *lease);
void allocator_unbind(struct allocator_slot *slot);
