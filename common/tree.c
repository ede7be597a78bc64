/* No red item has a red child, and all paths from the root down have equally many black items. */
#include "common/tree.h"

struct tree {
    void *root;
    size_t offset;
};

static struct tree_links *links(const struct tree *tree, const void *item)
{
    return (struct tree_links *)((const char *)item + tree->offset);
}

static enum tree_side opposite(enum tree_side side)
{
    return side == TREE_LEFT ? TREE_RIGHT : TREE_LEFT;
}

static void *parent_of(const struct tree *tree, const void *item)
{
    return links(tree, item)->parent;
}

static void *child_of(const struct tree *tree, const void *item, enum tree_side side)
{
    return links(tree, item)->children[side];
}

static enum tree_side side_of(const struct tree *tree, const void *parent, const void *child)
{
    return child_of(tree, parent, TREE_LEFT) == child ? TREE_LEFT : TREE_RIGHT;
}

static bool is_red(const struct tree *tree, const void *item)
{
    return item && links(tree, item)->is_red;
}

static void set_red(const struct tree *tree, void *item, bool red)
{
    links(tree, item)->is_red = red;
}

/* Without a parent, the child becomes the root. The child may be NULL. */
static void set_child(struct tree *tree, void *parent, enum tree_side side, void *child)
{
    if (parent)
        links(tree, parent)->children[side] = child;
    else
        tree->root = child;
    if (child)
        links(tree, child)->parent = parent;
}

static void replace(struct tree *tree, void *item, void *heir)
{
    void *parent = parent_of(tree, item);
    set_child(tree, parent, parent ? side_of(tree, parent, item) : TREE_LEFT, heir);
}

/* The item goes down on that side, and its other child takes its place. */
static void rotate(struct tree *tree, void *item, enum tree_side side)
{
    void *riser = child_of(tree, item, opposite(side));
    replace(tree, item, riser);
    set_child(tree, item, opposite(side), child_of(tree, riser, side));
    set_child(tree, riser, side, item);
}

void *tree_end(void *root, size_t offset, enum tree_side side)
{
    const struct tree *tree = &(struct tree){.offset = offset};
    while (root && child_of(tree, root, side))
        root = child_of(tree, root, side);
    return root;
}

void *tree_step(const void *item, size_t offset, enum tree_side side)
{
    const struct tree *tree = &(struct tree){.offset = offset};
    if (child_of(tree, item, side))
        return tree_end(child_of(tree, item, side), offset, opposite(side));
    while (parent_of(tree, item) && side_of(tree, parent_of(tree, item), item) == side)
        item = parent_of(tree, item);
    return parent_of(tree, item);
}

/* The item is red, and so may its parent be. */
static void part_reds(struct tree *tree, void *item)
{
    while (is_red(tree, parent_of(tree, item))) {
        void *parent = parent_of(tree, item);
        void *grandparent = parent_of(tree, parent);
        enum tree_side side = side_of(tree, grandparent, parent);
        void *uncle = child_of(tree, grandparent, opposite(side));
        set_red(tree, grandparent, true);
        if (!is_red(tree, uncle)) {
            if (side_of(tree, parent, item) != side)
                rotate(tree, parent, side);
            set_red(tree, child_of(tree, grandparent, side), false);
            rotate(tree, grandparent, opposite(side));
            return;
        }
        set_red(tree, parent, false);
        set_red(tree, uncle, false);
        item = grandparent;
    }
    set_red(tree, tree->root, false);
}

void *tree_attach(void *root, size_t offset, void *item, void *parent, enum tree_side side)
{
    struct tree *tree = &(struct tree){root, offset};
    *links(tree, item) = (struct tree_links){.is_red = true};
    set_child(tree, parent, side, item);
    part_reds(tree, item);
    return tree->root;
}

/* The paths through that child of the parent, which may be NULL, have one black item too few. */
static void restore_black(struct tree *tree, void *parent, void *child)
{
    while (parent && !is_red(tree, child)) {
        enum tree_side near = side_of(tree, parent, child), far = opposite(near);
        void *sibling = child_of(tree, parent, far);
        if (is_red(tree, sibling)) {
            set_red(tree, sibling, false);
            set_red(tree, parent, true);
            rotate(tree, parent, near);
        } else if (is_red(tree, child_of(tree, sibling, far))) {
            set_red(tree, sibling, is_red(tree, parent));
            set_red(tree, parent, false);
            set_red(tree, child_of(tree, sibling, far), false);
            rotate(tree, parent, near);
            return;
        } else if (is_red(tree, child_of(tree, sibling, near))) {
            set_red(tree, child_of(tree, sibling, near), false);
            set_red(tree, sibling, true);
            rotate(tree, sibling, far);
        } else {
            set_red(tree, sibling, true);
            child = parent;
            parent = parent_of(tree, child);
        }
    }
    if (child)
        set_red(tree, child, false);
}

void *tree_detach(void *root, size_t offset, void *item)
{
    struct tree *tree = &(struct tree){root, offset};
    /* An item with two children hands its place to the next one, which has at most one. */
    void *leaver = item;
    if (child_of(tree, item, TREE_LEFT) && child_of(tree, item, TREE_RIGHT))
        leaver = tree_step(item, offset, TREE_RIGHT);
    struct tree_links vacated = *links(tree, leaver);
    void *child = vacated.children[vacated.children[TREE_LEFT] ? TREE_LEFT : TREE_RIGHT];
    replace(tree, leaver, child);
    if (leaver != item) {
        replace(tree, item, leaver);
        set_child(tree, leaver, TREE_LEFT, child_of(tree, item, TREE_LEFT));
        set_child(tree, leaver, TREE_RIGHT, child_of(tree, item, TREE_RIGHT));
        set_red(tree, leaver, is_red(tree, item));
    }
    if (!vacated.is_red)
        restore_black(tree, vacated.parent == item ? leaver : vacated.parent, child);
    return tree->root;
}
