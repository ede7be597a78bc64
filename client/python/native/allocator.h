/* The functions through which PyTorch takes segments from a lease. It finds them by name:
 * gpupool_torch_free, and for each slot gpupool_torch_alloc_NN, where NN is the slot in octal.
 *
 * PyTorch calls them with its allocator locked, so they must never wait for the GIL. */
#pragma once

#include <gpupool/gpupool.h>

// clang-format off
#define EIGHT_SLOTS(X, high) \
    X(high##0) X(high##1) X(high##2) X(high##3) X(high##4) X(high##5) X(high##6) X(high##7)
#define ALL_SLOTS(X) \
    EIGHT_SLOTS(X, 0) EIGHT_SLOTS(X, 1) EIGHT_SLOTS(X, 2) EIGHT_SLOTS(X, 3) \
    EIGHT_SLOTS(X, 4) EIGHT_SLOTS(X, 5) EIGHT_SLOTS(X, 6) EIGHT_SLOTS(X, 7)
// clang-format on

#define DECLARE_ALLOC(slot) \
    GPUPOOL_API void *gpupool_torch_alloc_##slot(size_t size, int device, void *stream);
ALL_SLOTS(DECLARE_ALLOC)

GPUPOOL_API void gpupool_torch_free(void *pointer, size_t size, int device, void *stream);
