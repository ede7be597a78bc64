#include "server/base/fair_queue.h"

#include <stddef.h>

/* The link to the tenant's line or, if it has none, the one after the last line. */
static struct fair_queue_item **find_line(struct fair_queue *queue, const struct tenant *tenant)
{
    struct fair_queue_item **link = &queue->first_line;
    while (*link && (*link)->tenant != tenant)
        link = &(*link)->next_line;
    return link;
}

void fair_queue_add(struct fair_queue *queue, struct fair_queue_item *item)
{
    struct fair_queue_item **line = find_line(queue, item->tenant);
    item->behind = NULL;
    item->next_line = NULL;
    if (*line)
        (*line)->last->behind = item;
    else
        *line = item;
    (*line)->last = item;
}

struct fair_queue_item *fair_queue_take(struct fair_queue *queue)
{
    struct fair_queue_item *item = queue->first_line;
    if (!item)
        return NULL;
    queue->first_line = item->next_line;
    if (item->behind) {
        item->behind->last = item->last;
        *find_line(queue, item->tenant) = item->behind;
    }
    return item;
}
