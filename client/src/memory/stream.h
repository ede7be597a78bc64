/* Moving bytes between this process and any number of ranges on one server. */
#pragma once

#include "client/src/base/remote_range.h"

/* Without the lock. There is at least one range. Setting *is_cancelled, which may be NULL, ends the
 * copy early. */
gpupool_error *stream_ranges(enum direction direction, const struct remote_range *ranges,
                             size_t count, const _Atomic bool *is_cancelled);

/* The same for one range, in one call however large it is. */
gpupool_error *stream_range_whole(enum direction direction, const struct remote_range *range,
                                  const _Atomic bool *is_cancelled);
