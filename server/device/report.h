/* The log's lines about leases. With the device's lock held. */
#pragma once

#include "server/core/books.h"

void report_grant(const struct books_config *config, const struct lease *lease);
void report_loss(const struct books_config *config, const struct lease *lease, enum lease_fate fate,
                 const gpupool_error *why);
