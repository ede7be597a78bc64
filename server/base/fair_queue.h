/* A queue in which tenants take turns. Each tenant's items keep their order, and an item at the
 * head of its tenant's line waits for at most one of each other tenant. It allocates nothing. */
#pragma once

struct tenant;

struct fair_queue_item {
    const struct tenant *tenant;    /* The caller sets it. NULL stands for the daemon itself. */
    struct fair_queue_item *behind; /* In its tenant's line. */
    /* Only the head of a line has these. */
    struct fair_queue_item *last, *next_line;
};

/* All zero is empty. */
struct fair_queue {
    struct fair_queue_item *first_line;
};

void fair_queue_add(struct fair_queue *queue, struct fair_queue_item *item);
/* NULL if it is empty. */
struct fair_queue_item *fair_queue_take(struct fair_queue *queue);
