/* The allocations that a thread is about to give pointers. All of this needs the lock.
 *
 * The server has one hold for each lease and allocation, however often it is asked. So from the
 * answer to a Hold or an OpenName until its blocks are made, no thread may free those ids. */
#pragma once

#include "client/src/base/ids.h"
#include "client/src/base/state.h"

struct claim {
    struct ids ids; /* Sorted. */
    LIST_ENTRY(claim) in_lease;
};

void claims_add(gpupool_lease *lease, struct claim *claim);
void claims_remove(gpupool_lease *lease, struct claim *claim);
bool claims_have(const gpupool_lease *lease, uint64_t allocation_id);
