#include "server/core/dirty.h"

#include <string.h>

void dirty_mark(struct dirty *dirty, struct interval added)
{
    INVARIANT(added.start <= added.end);
    if (added.start == added.end)
        return;

    struct interval all[DIRTY_INTERVALS + 1];
    size_t count = 0, i = 0;
    for (; i < dirty->count && dirty->intervals[i].end < added.start; i++)
        all[count++] = dirty->intervals[i];
    for (; i < dirty->count && dirty->intervals[i].start <= added.end; i++) {
        added.start = min_u64(added.start, dirty->intervals[i].start);
        added.end = max_u64(added.end, dirty->intervals[i].end);
    }
    all[count++] = added;
    for (; i < dirty->count; i++)
        all[count++] = dirty->intervals[i];

    if (count > DIRTY_INTERVALS) {
        /* Bridging the narrowest gap adds the least to clear. */
        size_t best = 1;
        for (i = 2; i < count; i++)
            if (all[i].start - all[i - 1].end < all[best].start - all[best - 1].end)
                best = i;
        all[best - 1].end = all[best].end;
        count--;
        memmove(&all[best], &all[best + 1], (count - best) * sizeof *all);
    }
    memcpy(dirty->intervals, all, count * sizeof *all);
    dirty->count = count;
}

struct interval dirty_take(struct dirty *dirty, uint64_t most_bytes)
{
    INVARIANT(dirty->count > 0);
    struct interval *last = &dirty->intervals[dirty->count - 1];
    struct interval taken = {last->start,
                             last->start + min_u64(last->end - last->start, most_bytes)};
    last->start = taken.end;
    if (last->start == last->end)
        dirty->count--;
    return taken;
}
