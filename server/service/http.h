/* /metrics, /healthz and /readyz, on a thread of their own. */
#pragma once

#include "server/service/service.h"

struct http;

/* A port of 0 becomes the port that was picked. */
gpupool_error *http_start(struct service *service, struct address *address, struct http **out);

/* Takes NULL. */
void http_stop(struct http *http);
