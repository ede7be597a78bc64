#include "server/node/range_cursor.h"

#include <stdlib.h>

#include "server/base/field_checks.h"

gpupool_error *range_cursor_open(struct range_cursor *cursor, const struct caller *caller,
                                 struct range_list list, enum range_use use)
{
    *cursor = (struct range_cursor){0};
    TRY(check_count("ranges", list.count, MAX_BATCH_ITEMS));
    cursor->ranges = calloc(list.count + 1, sizeof *cursor->ranges);
    if (!cursor->ranges)
        return error_no_memory();
    for (size_t i = 0; i < list.count; i++) {
        struct range_request request;
        if (!list.read(list.items, i, &request))
            return error_new(STATUS_INVALID_ARGUMENT, "the request lacks a range");
        struct alloc_range range = {.lease_id = request.lease_id,
                                    .allocation_id = request.allocation_id,
                                    .offset = request.offset,
                                    .size_bytes = request.size_bytes,
                                    .scope = caller_scope(caller),
                                    .is_target = use == RANGES_TO_WRITE};
        TRY(device_check_range(node_device_of(caller->node, range.lease_id), &range));
        if (range.size_bytes)
            cursor->ranges[cursor->count++] = range;
        cursor->left_bytes += range.size_bytes;
    }
    return NULL;
}

void range_cursor_close(struct range_cursor *cursor)
{
    free(cursor->ranges);
    *cursor = (struct range_cursor){0};
}

struct device *range_cursor_device(const struct range_cursor *cursor, const struct node *node)
{
    INVARIANT(cursor->left_bytes && cursor->next < cursor->count);
    return node_device_of(node, cursor->ranges[cursor->next].lease_id);
}

struct alloc_range range_cursor_step(struct range_cursor *cursor, uint64_t most_bytes)
{
    INVARIANT(cursor->left_bytes && cursor->next < cursor->count);
    struct alloc_range step = cursor->ranges[cursor->next];
    uint64_t rest_bytes = step.size_bytes - cursor->offset;
    step.offset += cursor->offset;
    step.size_bytes = min_u64(rest_bytes, min_u64(most_bytes, cursor->left_bytes));
    cursor->left_bytes -= step.size_bytes;
    cursor->offset += step.size_bytes;
    if (step.size_bytes == rest_bytes) {
        cursor->next++;
        cursor->offset = 0;
    }
    return step;
}

struct range_cursor range_cursor_split(struct range_cursor *cursor, uint64_t size_bytes)
{
    INVARIANT(size_bytes <= cursor->left_bytes);
    struct range_cursor first = *cursor;
    first.left_bytes = size_bytes;
    while (size_bytes)
        size_bytes -= range_cursor_step(cursor, size_bytes).size_bytes;
    return first;
}

static bool ranges_overlap(const struct alloc_range *a, const struct alloc_range *b)
{
    return a->allocation_id == b->allocation_id && a->offset < b->offset + b->size_bytes &&
           b->offset < a->offset + a->size_bytes;
}

bool range_cursors_may_overlap(const struct range_cursor *first, const struct range_cursor *second)
{
    if (first->count * second->count > (size_t)MAX_PIECE_RANGES * MAX_PIECE_RANGES)
        return true;
    for (size_t i = 0; i < first->count; i++)
        for (size_t k = 0; k < second->count; k++)
            if (ranges_overlap(&first->ranges[i], &second->ranges[k]))
                return true;
    return false;
}
