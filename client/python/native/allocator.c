/* PyTorch calls these with its allocator locked, so they must never wait for Python's lock. */
#include "client/python/native/allocator.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

struct allocator_slot {
    struct owner *lease;
};

/* It holds its lease, which therefore outlives the pool if a tensor does. */
struct segment {
    struct owner *block;
    LIST_ENTRY(segment) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct allocator_slot slots[ALLOCATOR_SLOT_COUNT];
static LIST_HEAD(, segment) segments = LIST_HEAD_INITIALIZER(segments);

struct allocator_slot *allocator_bind(size_t index, struct owner *lease)
{
    pthread_mutex_lock(&lock);
    slots[index].lease = lease;
    pthread_mutex_unlock(&lock);
    return &slots[index];
}

void allocator_unbind(struct allocator_slot *slot)
{
    allocator_bind((size_t)(slot - slots), NULL);
}

static bool succeeds(gpupool_error *error)
{
    bool is_fine = error == NULL;
    gpupool_error_free(error);
    return is_fine;
}

static bool is_on_gpu(gpupool_client *client, const void *pointer, int device)
{
    gpupool_pointer_info info = {.struct_size = sizeof info};
    return succeeds(gpupool_get_pointer_info(client, pointer, &info)) &&
           info.cuda_ordinal == device;
}

/* PyTorch reports NULL as lack of memory. */
static void *allocate(size_t index, size_t size, int device)
{
    pthread_mutex_lock(&lock);
    struct owner *lease = owner_retain(slots[index].lease);
    pthread_mutex_unlock(&lock);
    struct owner *block = lease ? owner_new(OWNER_BLOCK, NULL, lease, NULL) : NULL;
    struct segment *segment = malloc(sizeof *segment);
    gpupool_alloc_options options = {
        .struct_size = sizeof options, .label = "torch segment", .mapped = 1};
    void *pointer = NULL;

    if (block && segment &&
        succeeds(gpupool_alloc(lease->object, size, &options, &block->object)) &&
        is_on_gpu(lease->parent->object, block->object, device)) {
        pointer = block->object;
        segment->block = block;
        pthread_mutex_lock(&lock);
        LIST_INSERT_HEAD(&segments, segment, link);
        pthread_mutex_unlock(&lock);
    } else {
        free(segment);
        owner_release(block);
    }
    owner_release(lease);
    return pointer;
}

GPUPOOL_API void gpupool_torch_free(void *pointer, size_t size, int device, void *stream);

/* Kernels may still be queued on the segment. The library waits for them before it unmaps. */
void gpupool_torch_free(void *pointer, size_t size, int device, void *stream)
{
    (void)size, (void)device, (void)stream;
    pthread_mutex_lock(&lock);
    struct segment *segment = LIST_FIRST(&segments);
    while (segment && segment->block->object != pointer)
        segment = LIST_NEXT(segment, link);
    if (segment)
        LIST_REMOVE(segment, link);
    pthread_mutex_unlock(&lock);
    if (segment)
        owner_release(segment->block);
    free(segment);
}

/* The index is written as two octal digits. */
// clang-format off
#define SLOT(high, low) \
    GPUPOOL_API void *gpupool_torch_alloc_##high##low(size_t size, int device, void *stream); \
    void *gpupool_torch_alloc_##high##low(size_t size, int device, void *stream) \
    { \
        (void)stream; \
        return allocate(0##high##low, size, device); \
    }
#define EIGHT_SLOTS(high) \
    SLOT(high, 0) SLOT(high, 1) SLOT(high, 2) SLOT(high, 3) \
    SLOT(high, 4) SLOT(high, 5) SLOT(high, 6) SLOT(high, 7)
EIGHT_SLOTS(0) EIGHT_SLOTS(1) EIGHT_SLOTS(2) EIGHT_SLOTS(3)
EIGHT_SLOTS(4) EIGHT_SLOTS(5) EIGHT_SLOTS(6) EIGHT_SLOTS(7)
