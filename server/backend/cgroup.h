/* What the process's control groups allow it. */
#pragma once

#include <stdint.h>

/* The lowest memory limit of its group and those above, in either version of cgroups, or
 * UINT64_MAX. libuv's answer is right only for the group at the root of the mount. */
uint64_t cgroup_memory_limit(void);
