/* The cache's part of ledger_check. */
#pragma once

#include "server/core/model.h"

/* Recounts everything. NULL, or the first invariant that does not hold. */
const char *cache_check(struct ledger *ledger);
