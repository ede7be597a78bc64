/* Lists of the ids of leases or allocations. */
#pragma once

#include "common/messages.h"

/* It does not own the items. */
struct ids {
    uint64_t *items;
    size_t count;
};

void ids_sort(struct ids ids);
/* Where an id is among sorted ones, or NULL. */
uint64_t *ids_find(struct ids sorted, uint64_t id);
bool ids_overlap(struct ids sorted, struct ids others);

/* Adds an id, unless the list ends with it already. There must be room for it. */
void ids_append(struct ids *ids, uint64_t id);

/* Sorted, in storage for MAX_BATCH_ITEMS. */
struct ids ids_of_allocations(PbAllocation *const *allocations, size_t count, uint64_t *storage);
