/* libbsd's red-black trees, and a search for the last node at or before a key. */
#pragma once

#include <bsd/sys/tree.h>

/* libbsd's static variant leans on a macro that Linux lacks. */
#define TREE_DEFINE(name, type, field, compare) \
    RB_GENERATE_INTERNAL(name, type, field, compare, __attribute__((unused)) static) \
    __attribute__((unused)) static struct type *name##_floor(const struct name *head, \
                                                             struct type *key) \
    { \
        struct type *found = NULL; \
        for (struct type *node = RB_ROOT(head); node;) { \
            if (compare(node, key) <= 0) { \
                found = node; \
                node = RB_RIGHT(node, field); \
            } else { \
                node = RB_LEFT(node, field); \
            } \
        } \
        return found; \
    }
