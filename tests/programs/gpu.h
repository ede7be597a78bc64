/* What a program that maps memory does with its own CUDA driver, apart from the library's. */
#pragma once

#include "tests/programs/scenario.h"

bool is_on_gpu(void);
gpupool_pointer_info info_of(gpupool_client *owner, const void *pointer);

/* Through the mapping alone: by the GPU if it reaches the memory, else by the CPU. A fill is only
 * queued. */
void mapped_fill(const gpupool_pointer_info *block, uint8_t value);
bool mapped_holds(const gpupool_pointer_info *block, uint8_t value);
void wait_for_gpu(const gpupool_pointer_info *block);
bool is_read_only(const gpupool_pointer_info *block);
bool has_current_context(void);

/* Memory of this process's own on its first GPU, and a descriptor for it. */
struct own_memory {
    gpupool_pointer_info block;
    unsigned long long handle;
    int descriptor;
};
struct own_memory own_memory_new(size_t size);
void own_memory_free(const struct own_memory *memory);
