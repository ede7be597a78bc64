/* The recount of the ledger that tests and checking builds run. */
#pragma once

#include "server/core/model.h"

/* Recounts everything, while no batch or plan is open. NULL, or the first invariant that does not
 * hold. */
const char *ledger_check(struct ledger *ledger);
