/* The descriptors that a vault keeps, by their keys. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/tree.h"

struct item {
    uint64_t key, number;
    int descriptor;
    RB_ENTRY(item) by_key;
};

/* All zero is empty. */
struct shelf {
    RB_HEAD(items_by_key, item) items;
    uint64_t count;
};

/* It takes the descriptor. False without memory. */
bool shelf_put(struct shelf *shelf, uint64_t key, uint64_t number, int descriptor);
void shelf_drop(struct shelf *shelf, uint64_t key);
void shelf_clear(struct shelf *shelf);

bool shelf_has(struct shelf *shelf, uint64_t key);
/* The item after `previous`, or the first. NULL after the last. */
struct item *shelf_next(struct shelf *shelf, struct item *previous);
