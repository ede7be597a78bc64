#include "server/vault/program/shelf.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base.h"

static int compare_keys(const struct item *a, const struct item *b)
{
    return compare_u64(a->key, b->key);
}

TREE_DEFINE(items_by_key, item, by_key, compare_keys)

static struct item *find(struct shelf *shelf, uint64_t key)
{
    return RB_FIND(items_by_key, &shelf->items, &(struct item){.key = key});
}

bool shelf_put(struct shelf *shelf, uint64_t key, uint64_t number, int descriptor)
{
    struct item *item = malloc(sizeof *item);
    if (!item) {
        close(descriptor);
        return false;
    }
    *item = (struct item){.key = key, .number = number, .descriptor = descriptor};
    shelf_drop(shelf, key);
    RB_INSERT(items_by_key, &shelf->items, item);
    shelf->count++; /* NOLINT(clang-analyzer-unix.Malloc): the tree has it. */
    return true;
}

void shelf_drop(struct shelf *shelf, uint64_t key)
{
    struct item *item = find(shelf, key);
    if (!item)
        return;
    RB_REMOVE(items_by_key, &shelf->items, item);
    shelf->count--;
    close(item->descriptor);
    free(item);
}

void shelf_clear(struct shelf *shelf)
{
    while (!RB_EMPTY(&shelf->items))
        shelf_drop(shelf, RB_ROOT(&shelf->items)->key);
}

bool shelf_has(struct shelf *shelf, uint64_t key)
{
    return find(shelf, key) != NULL;
}

struct item *shelf_next(struct shelf *shelf, struct item *previous)
{
    if (previous)
        return RB_NEXT(items_by_key, NULL, previous);
    return RB_MIN(items_by_key, &shelf->items);
}
