/* Runs the parts of one large copy side by side, each on a thread and a connection of its own. */
#pragma once

#include "client/src/base/remote_range.h"

enum { MAX_PARTS = 4 };

/* How many parts suit a copy of that size on that server. */
size_t parts_choose_count(struct server *server, uint64_t size_bytes);
/* The same for a transport that is known. */
size_t parts_count_for(gpupool_transport transport, uint64_t size_bytes);

struct part {
    size_t index, count;
    const _Atomic bool *is_pointless; /* Another part has failed. */
};

/* That part's share of a range. The range must have at least a byte for each. */
struct remote_range part_of(struct remote_range whole, const struct part *part);

/* Returns once all parts have ended, with the error of the one that failed first. */
gpupool_error *parts_run(size_t count, gpupool_error *(*run)(const struct part *part, void *state),
                         void *state);
