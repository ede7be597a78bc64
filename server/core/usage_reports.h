/* What jobs report of the memory that they take through CUDA themselves.
 *
 * A report is a client's word, and is soon out of date. So it releases a promise only as far as the
 * driver's own figure bears it out. */
#pragma once

#include "server/core/model.h"

/* A report with a sequence that is not 0 and not the highest yet is ignored. */
gpupool_error *usage_report_submit(struct ledger *ledger, struct lease *lease,
                                   uint64_t measured_bytes, uint64_t sequence);
/* Forgets the reservation's report, and goes back to the estimate. */
void usage_report_drop(struct ledger *ledger, struct reservation *reservation);
/* Drops the reports that are too old. */
void usage_reports_lapse(struct ledger *ledger);
/* Some process has freed so much. Until they report again, it may have been any of the jobs. */
void usage_reports_discount(struct ledger *ledger, uint64_t freed_bytes);
/* Tracks what a job has mapped, which the driver may count as its own use. */
void usage_reports_note_mapping(struct ledger *ledger, const struct mapping *mapping,
                                enum ledger_change change);
/* Up to `most` leases with their use, the largest first. Returns how many. */
size_t usage_reports_biggest(const struct ledger *ledger, struct scope scope,
                             struct holder_summary *out, size_t most);
