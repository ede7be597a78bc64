/* The log's lines about leases and evictions. With the device's lock held. */
#pragma once

#include "server/core/ledger.h"

void log_lease_granted(const struct ledger_config *config, const struct lease *lease);
void log_lease_lost(const struct ledger_config *config, const struct lease *lease,
                    enum lease_fate fate, const gpupool_error *why);
void log_lease_overrun(const struct ledger_config *config, const struct lease *lease,
                       const gpupool_error *why);
void log_name_evicted(const struct ledger_config *config, const struct name *name,
                      const gpupool_error *why);
void log_name_lost(const struct ledger_config *config, const struct tenant *tenant,
                   const char *text, const gpupool_error *why);
