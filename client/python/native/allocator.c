#include "client/python/native/allocator.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "client/python/native/owner.h"
#include "common/invariant.h"

/* Its block holds the lease, which therefore outlives PyTorch's pool if a tensor does. */
struct segment {
    struct owner *block;
    LIST_ENTRY(segment) link;
};

static pthread_mutex_t segment_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, segment) segments = LIST_HEAD_INITIALIZER(segments);

/* PyTorch can be told only NULL, which it blames on fragmentation, so the cause is printed. */
static void print_cause(size_t size, const char *cause)
{
    (void)fprintf(stderr, "gpupool: PyTorch's pool gets no segment of %zu bytes: %s\n", size,
                  cause);
}

/* Gives the block its memory, and says whether that is on the GPU that PyTorch wants. */
static bool allocate_block(struct owner *block, size_t size, int device)
{
    gpupool_lease *lease = block->parent->object;
    gpupool_client *client = block->parent->parent->object;
    gpupool_alloc_options options = {
        .struct_size = sizeof options, .label = "torch segment", .mapped = 1};
    gpupool_pointer_info info = {.struct_size = sizeof info};

    gpupool_error *error = gpupool_alloc(lease, size, &options, &block->object);
    if (!error)
        error = gpupool_get_pointer_info(client, block->object, &info);
    if (error) {
        print_cause(size, gpupool_error_message(error));
        gpupool_error_free(error);
        return false;
    }
    if (info.cuda_ordinal != device) {
        print_cause(size, "its lease is on another GPU; give use_mem_pool that one as device=");
        return false;
    }
    return true;
}

static void *allocate(size_t slot, size_t size, int device)
{
    struct owner *lease = owner_retain_slot_lease(slot);
    if (!lease) {
        print_cause(size, "its lease is closed");
        return NULL;
    }
    struct owner *block = owner_new(OWNER_BLOCK, NULL, lease, NULL);
    owner_release(lease);
    struct segment *segment = malloc(sizeof *segment);
    if (!block || !segment || !allocate_block(block, size, device)) {
        free(segment);
        owner_release(block);
        return NULL;
    }
    void *pointer = block->object;
    segment->block = block;
    pthread_mutex_lock(&segment_lock);
    LIST_INSERT_HEAD(&segments, segment, link);
    pthread_mutex_unlock(&segment_lock);
    return pointer;
}

/* The leading 0 makes the slot's two digits an octal number. */
#define DEFINE_ALLOC(slot) \
    void *gpupool_torch_alloc_##slot(size_t size, int device, void *stream) \
    { \
        _Static_assert(0##slot < SLOT_COUNT, "there is such a slot"); \
        (void)stream; \
        return allocate(0##slot, size, device); \
    }
ALL_SLOTS(DEFINE_ALLOC)

/* Kernels may still be queued on the segment. The library waits for them before it unmaps. */
void gpupool_torch_free(void *pointer, size_t size, int device, void *stream)
{
    (void)size;
    (void)device;
    (void)stream;
    pthread_mutex_lock(&segment_lock);
    struct segment *segment = LIST_FIRST(&segments);
    while (segment && segment->block->object != pointer)
        segment = LIST_NEXT(segment, link);
    if (segment)
        LIST_REMOVE(segment, link);
    pthread_mutex_unlock(&segment_lock);
    if (!segment)
        return;
    INVARIANT(segment->block->references == 1);
    owner_release(segment->block);
    free(segment);
}
