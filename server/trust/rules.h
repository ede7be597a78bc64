/* The one table of who may call what. */
#pragma once

#include "server/trust/roster.h"

struct rule {
    const char *path;
    enum role least_role;
    bool needs_map;
};

/* NULL for an RPC that is not listed, which nobody may call. */
const struct rule *rule_for(const char *path);
