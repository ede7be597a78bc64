/* Fill and Copy, whose bytes never leave the daemon. Their replies are empty. */
#pragma once

#include "server/node/range_cursor.h"

/* Each list has one range. A value that is not a byte is refused. */
void node_fill(const struct caller *caller, struct range_list target, uint32_t value);
void node_copy(const struct caller *caller, struct range_list target, struct range_list source);
