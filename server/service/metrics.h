/* The counters in Prometheus's text format. No label comes from a client, so none can grow. */
#pragma once

#include <stdio.h>

#include "server/service/service.h"

void metrics_observe(void *service, size_t method_index, enum status status, uint64_t elapsed);
void metrics_write(struct service *service, FILE *stream);
