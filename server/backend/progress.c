#include "server/backend/progress.h"

static _Thread_local struct progress *own;

void progress_begin(struct progress *progress)
{
    INVARIANT(!own && !progress->is_at_work);
    own = progress;
    own->steps++;
    own->is_at_work = true;
}

void progress_end(void)
{
    INVARIANT(own);
    own->is_at_work = false;
    own = NULL;
}

void progress_note(void)
{
    if (own)
        own->steps++;
}

uint64_t progress_stall_time(struct progress *progress, uint64_t now)
{
    INVARIANT(now >= progress->seen_at);
    bool is_at_work = progress->is_at_work;
    uint64_t steps = progress->steps;
    if (!is_at_work || steps != progress->seen_steps) {
        progress->seen_steps = steps;
        progress->seen_at = now;
    }
    return now - progress->seen_at;
}
