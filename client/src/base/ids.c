#include "client/src/base/ids.h"

#include <stdlib.h>

#include "common/limits.h"

static int compare_ids(const void *a, const void *b)
{
    return compare_u64(*(const uint64_t *)a, *(const uint64_t *)b);
}

void ids_sort(struct ids ids)
{
    if (ids.count > 1)
        qsort(ids.items, ids.count, sizeof *ids.items, compare_ids);
}

uint64_t *ids_find(struct ids sorted, uint64_t id)
{
    if (!sorted.count)
        return NULL;
    return bsearch(&id, sorted.items, sorted.count, sizeof id, compare_ids);
}

bool ids_overlap(struct ids sorted, struct ids others)
{
    for (size_t i = 0; i < others.count && sorted.count; i++)
        if (ids_find(sorted, others.items[i]))
            return true;
    return false;
}

void ids_append(struct ids *ids, uint64_t id)
{
    if (ids->count == 0 || ids->items[ids->count - 1] != id)
        ids->items[ids->count++] = id;
}

struct ids ids_of_allocations(PbAllocation *const *allocations, size_t count, uint64_t *storage)
{
    struct ids ids = {storage, min_u64(count, MAX_BATCH_ITEMS)};
    for (size_t i = 0; i < ids.count; i++)
        storage[i] = allocations[i]->id;
    ids_sort(ids);
    return ids;
}
