/* Moving bytes between this process and any number of ranges on one server. */
#pragma once

#include "client/src/base/remote_range.h"

/* Without the lock. There is at least one range. Setting *is_cancelled, which may be NULL, ends the
 * copy early. */
gpupool_error *stream_ranges(enum direction direction, const struct remote_range *ranges,
                             size_t count, const _Atomic bool *is_cancelled);

/* The same for one piece of a larger copy, in one call however large it is. The server counts only
 * the first piece as a transfer. */
gpupool_error *stream_piece(enum direction direction, const struct remote_range *range,
                            bool is_first, const _Atomic bool *is_cancelled);
