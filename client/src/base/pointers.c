#include "client/src/base/pointers.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/limits.h"
#include "common/units.h"

/* Addresses are reserved this many at a time: an mmap for each block would run into
 * vm.max_map_count. */
#define RESERVE_BYTES (64 * GIB)
#define QUARANTINE_BYTES (256 * GIB)

static int compare_blocks(const struct block *a, const struct block *b)
{
    return compare_u64(a->addresses->start, b->addresses->start);
}

TREE_DEFINE(blocks_by_address, block, by_address, compare_blocks)

static void release_oldest(struct pointers *pointers)
{
    struct span *oldest = pointers->quarantine[pointers->quarantine_first];
    pointers->quarantine_first = (pointers->quarantine_first + 1) % QUARANTINE_SPANS;
    SUBTRACT(pointers->quarantine_count, 1);
    SUBTRACT(pointers->quarantine_bytes, oldest->size);
    span_set_give(&pointers->vacant, oldest);
}

void pointers_destroy(struct pointers *pointers)
{
    INVARIANT(RB_EMPTY(&pointers->blocks));
    while (pointers->quarantine_count)
        release_oldest(pointers);
    for (struct span *reserved = span_set_first(&pointers->reserved); reserved;
         reserved = span_set_next(reserved))
        munmap((void *)(uintptr_t)reserved->start, reserved->size);
    span_set_clear(&pointers->reserved);
    span_set_clear(&pointers->vacant);
}

static bool reserve_addresses(struct pointers *pointers, uint64_t size)
{
    void *base = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return false;
    struct span *reserved = span_new((uintptr_t)base, size),
                *vacant = span_new((uintptr_t)base, size);
    if (!reserved || !vacant) {
        free(reserved);
        free(vacant);
        munmap(base, size);
        return false;
    }
    span_set_give(&pointers->reserved, reserved);
    span_set_give(&pointers->vacant, vacant);
    return true;
}

static struct span *find_addresses(struct pointers *pointers, uint64_t size, uint64_t alignment)
{
    struct span *hole = span_set_best_fit(&pointers->vacant, size, alignment);
    if (hole)
        return hole;
    /* Under ulimit -v, take only what is needed, and give up the quarantine before failing. */
    uint64_t needed = round_up(size + alignment, MAX_ALIGNMENT);
    if (!reserve_addresses(pointers, max_u64(needed, RESERVE_BYTES)) &&
        !reserve_addresses(pointers, needed))
        while (pointers->quarantine_count)
            release_oldest(pointers);
    return span_set_best_fit(&pointers->vacant, size, alignment);
}

gpupool_error *pointers_add(struct pointers *pointers, const PbAllocation *allocation,
                            void *mapped_at, struct block **out)
{
    uint64_t size = allocation->size_bytes, alignment = allocation->alignment;
    if (size == 0 || size > MAX_SIZE_BYTES || !is_power_of_two(alignment) ||
        alignment > MAX_ALIGNMENT)
        return error_new(STATUS_PROTOCOL_ERROR, "the server's reply has an impossible allocation");
    /* The extra byte keeps one past a block's end from being the next block. */
    uint64_t span_bytes = round_up(size + 1, BLOCK_UNIT_BYTES);
    struct span *hole = NULL;
    if (!mapped_at) {
        hole = find_addresses(pointers, span_bytes, alignment);
        if (!hole)
            return error_new(STATUS_OUT_OF_HOST_MEMORY,
                             "this process has no addresses left for a device pointer of %s; check "
                             "ulimit -v",
                             format_size(size).text);
    }
    struct block *block =
        calloc(1, sizeof *block + strlen(allocation->label) + strlen(allocation->element_type) + 2);
    if (!block)
        return error_no_memory();
    if (mapped_at)
        block->addresses = span_new((uintptr_t)mapped_at, span_bytes);
    else
        block->addresses =
            span_set_take(&pointers->vacant, hole, round_up(hole->start, alignment), span_bytes);
    if (!block->addresses) {
        free(block);
        return error_no_memory();
    }
    char *type = stpcpy(block->label, allocation->label) + 1;
    stpcpy(type, allocation->element_type);
    block->element_type = type;
    block->element_size = allocation->element_size;
    block->size_bytes = size;
    block->allocation_id = allocation->id;
    block->count = 1;
    block->heap = allocation->heap;
    block->is_mappable = allocation->mappable;
    block->is_wrapped = allocation->wrapped;
    RB_INSERT(blocks_by_address, &pointers->blocks, block);
    *out = block;
    return NULL;
}

void pointers_remove(struct pointers *pointers, struct block *block)
{
    RB_REMOVE(blocks_by_address, &pointers->blocks, block);
    if (block->mapping) {
        free(block->addresses);
        free(block);
        return;
    }
    while (pointers->quarantine_count == QUARANTINE_SPANS ||
           pointers->quarantine_bytes > QUARANTINE_BYTES)
        release_oldest(pointers);
    size_t last = (pointers->quarantine_first + pointers->quarantine_count) % QUARANTINE_SPANS;
    pointers->quarantine_count++;
    pointers->quarantine[last] = block->addresses;
    pointers->quarantine_bytes += block->addresses->size;
    free(block);
}

static struct block *last_at_or_before(const struct pointers *pointers, const void *address)
{
    struct block key = {.addresses = &(struct span){.start = (uintptr_t)address}};
    return blocks_by_address_floor(&pointers->blocks, &key);
}

struct block *pointers_from(struct pointers *pointers, uint64_t address)
{
    struct block key = {.addresses = &(struct span){.start = address}};
    return RB_NFIND(blocks_by_address, &pointers->blocks, &key);
}

struct block *pointers_find(const struct pointers *pointers, const void *address)
{
    struct block *block = last_at_or_before(pointers, address);
    if (!block || (uintptr_t)address - block->addresses->start >= block->size_bytes)
        return NULL;
    return block;
}

gpupool_error *pointers_require_inside(const struct pointers *pointers, const void *address,
                                       struct block **out)
{
    TRY(pointers_require(pointers, address, out));
    if ((uintptr_t)address - (*out)->addresses->start >= (*out)->size_bytes)
        return error_new(STATUS_INVALID_POINTER, "%p is past the end of the allocation at %p",
                         address, block_pointer(*out));
    return NULL;
}

gpupool_error *pointers_require(const struct pointers *pointers, const void *address,
                                struct block **out)
{
    struct block *block = last_at_or_before(pointers, address);
    if (block && (uintptr_t)address < span_end(block->addresses)) {
        *out = block;
        return NULL;
    }
    if (pointers_cover(pointers, address))
        return error_new(
            STATUS_INVALID_POINTER,
            "%p is in no live allocation: was it freed already, or its lease released?", address);
    return error_new(STATUS_INVALID_POINTER, "%p is not a device pointer of this client", address);
}

bool pointers_cover(const struct pointers *pointers, const void *address)
{
    return span_set_find(&pointers->reserved, (uintptr_t)address) != NULL;
}
