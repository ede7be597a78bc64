/* Red-black trees whose links lie in their items, so that no operation allocates. The macros have
 * the names and meanings of BSD's, whose header many systems lack. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum tree_side { TREE_LEFT, TREE_RIGHT };

/* Each pointer is to an item, or NULL. */
struct tree_links {
    void *parent, *children[2];
    bool is_red;
};

/* `offset` is where an item has its links. The first two return the new root. */
void *tree_attach(void *root, size_t offset, void *item, void *parent, enum tree_side side);
void *tree_detach(void *root, size_t offset, void *item);
/* The last item on that side, and an item's neighbour on that side. Either may be NULL. */
void *tree_end(void *root, size_t offset, enum tree_side side);
void *tree_step(const void *item, size_t offset, enum tree_side side);

/* All zero is an empty tree. */
#define RB_HEAD(name, type) \
    struct name { \
        struct type *root; \
    }
#define RB_ENTRY(type) struct tree_links

#define RB_ROOT(head) ((head)->root)
#define RB_EMPTY(head) ((head)->root == NULL)
#define RB_LEFT(item, field) ((__typeof__(item))(item)->field.children[TREE_LEFT])
#define RB_RIGHT(item, field) ((__typeof__(item))(item)->field.children[TREE_RIGHT])

/* These need TREE_DEFINE. If an equal item is there, RB_INSERT returns it and adds nothing. */
#define RB_INSERT(name, head, item) name##_tree_insert(head, item)
#define RB_REMOVE(name, head, item) name##_tree_remove(head, item)
#define RB_FIND(name, head, key) name##_tree_find(head, key)
/* The first item at or after the key. NAME_floor gives the last one at or before it. */
#define RB_NFIND(name, head, key) name##_tree_nearest(head, key, TREE_RIGHT)
#define RB_MIN(name, head) name##_tree_end(head, TREE_LEFT)
#define RB_MAX(name, head) name##_tree_end(head, TREE_RIGHT)
#define RB_NEXT(name, head, item) name##_tree_step(item, TREE_RIGHT)
#define RB_PREV(name, head, item) name##_tree_step(item, TREE_LEFT)
#define RB_FOREACH(item, name, head) \
    for ((item) = RB_MIN(name, head); (item); (item) = RB_NEXT(name, head, item))

#define TREE_FUNCTION __attribute__((unused)) static

#define TREE_DEFINE(name, type, field, compare) \
    TREE_FUNCTION struct type *name##_tree_insert(struct name *head, struct type *item) \
    { \
        struct type *parent = NULL; \
        enum tree_side side = TREE_LEFT; \
        for (struct type *at = head->root; at; at = at->field.children[side]) { \
            int order = compare(item, at); \
            if (order == 0) \
                return at; \
            parent = at; \
            side = order < 0 ? TREE_LEFT : TREE_RIGHT; \
        } \
        head->root = tree_attach(head->root, offsetof(struct type, field), item, parent, side); \
        return NULL; \
    } \
    TREE_FUNCTION void name##_tree_remove(struct name *head, struct type *item) \
    { \
        head->root = tree_detach(head->root, offsetof(struct type, field), item); \
    } \
    TREE_FUNCTION struct type *name##_tree_find(const struct name *head, struct type *key) \
    { \
        struct type *at = head->root; \
        while (at) { \
            int order = compare(key, at); \
            if (order == 0) \
                break; \
            at = order < 0 ? RB_LEFT(at, field) : RB_RIGHT(at, field); \
        } \
        return at; \
    } \
    TREE_FUNCTION struct type *name##_tree_nearest(const struct name *head, struct type *key, \
                                                   enum tree_side side) \
    { \
        struct type *found = NULL; \
        for (struct type *at = head->root; at;) { \
            int order = compare(key, at); \
            if (order == 0) \
                return at; \
            if ((order < 0) == (side == TREE_RIGHT)) \
                found = at; \
            at = order < 0 ? RB_LEFT(at, field) : RB_RIGHT(at, field); \
        } \
        return found; \
    } \
    TREE_FUNCTION struct type *name##_floor(const struct name *head, struct type *key) \
    { \
        return name##_tree_nearest(head, key, TREE_LEFT); \
    } \
    TREE_FUNCTION struct type *name##_tree_end(const struct name *head, enum tree_side side) \
    { \
        return tree_end(head->root, offsetof(struct type, field), side); \
    } \
    TREE_FUNCTION struct type *name##_tree_step(const struct type *item, enum tree_side side) \
    { \
        return tree_step(item, offsetof(struct type, field), side); \
    }
