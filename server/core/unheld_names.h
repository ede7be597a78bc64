/* The sealed names that no lease holds, by size. They take room that no list of leases explains. */
#pragma once

#include "server/core/model.h"

/* Enters the name in its account's rankings, or takes it out. */
void unheld_names_review(struct ledger *ledger, struct name *name, bool is_unheld);
/* Up to `most`, the largest first, whose texts are only lent. Returns how many. */
size_t unheld_names_biggest(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                            struct unheld_name *out, size_t most);
/* A copy of the error that also gives their total, unless that is 0, and the biggest of them. */
gpupool_error *unheld_names_explain(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                                    uint64_t total_bytes, const gpupool_error *error);
