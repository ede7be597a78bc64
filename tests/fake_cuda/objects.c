#include "tests/fake_cuda/objects.h"

#include <stdlib.h>
#include <sys/mman.h>

struct objects regions;

struct object *add(struct objects *set, struct object value)
{
    struct object *object = must_allocate(sizeof *object);
    *object = value;
    if (object->physical)
        object->physical->references++;
    RB_INSERT(objects, set, object);
    return object;
}

void drop(struct objects *set, struct object *object)
{
    struct physical *physical = object->physical;
    if (physical && --physical->references == 0)
        physical_free(physical);
    RB_REMOVE(objects, set, object);
    free(object);
}

struct object *overlapping(struct objects *set, uint64_t start, uint64_t size)
{
    struct object *last = objects_floor(set, &(struct object){.start = start + size - 1});
    return last && last->start + last->size > start ? last : NULL;
}

struct object *exactly(struct objects *set, uint64_t start, enum kind kind)
{
    struct object *object = overlapping(set, start, 1);
    return object && object->start == start && object->kind == kind ? object : NULL;
}

struct object *add_region(enum kind kind, uint64_t size, uint64_t alignment, int protection)
{
    char *base = mmap(NULL, size + alignment, protection,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return NULL;
    uint64_t skipped = round_up((uintptr_t)base, alignment) - (uintptr_t)base;
    uint64_t kept = round_up(size, HOST_PAGE_BYTES);
    if (skipped)
        munmap(base, skipped);
    munmap(base + skipped + kept, alignment - skipped);
    return add(&regions,
               (struct object){.start = (uintptr_t)base + skipped, .size = size, .kind = kind});
}

CUresult drop_region(struct object *region)
{
    if (streams_use(region->start, region->size))
        return become_sticky(violation(CUDA_ERROR_ILLEGAL_ADDRESS, "queued work uses the memory"));
    munmap(host_pointer(region->start), region->size);
    drop(&regions, region);
    return CUDA_SUCCESS;
}

void report_leaked(struct objects *set, const char *name)
{
    size_t count = 0;
    struct object *object;
    RB_FOREACH (object, objects, set)
        count++;
    if (count)
        machine_report("leak: %zu %s", count, name);
}
