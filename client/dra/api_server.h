/* Requests to Kubernetes' API server. A connection is for one thread. */
#pragma once

#include <jansson.h>

#include "client/dra/options.h"

#define RESOURCE_API "/apis/resource.k8s.io/v1"

struct api_server;

/* It makes no request, so it fails only on bad settings. */
gpupool_error *api_server_open(const struct options *options, struct api_server **out);

/* A body is sent as a server-side apply. GPUPOOL_NOT_FOUND means that the API server itself has
 * said that the object does not exist, and so never stands for a missing API or a proxy's 404. */
PRINTF_LIKE(5)
gpupool_error *api_request(struct api_server *api, const char *method, const json_t *body,
                           json_t **out, const char *path_format, ...);

/* GPUPOOL_NOT_FOUND also if the claim of that name has another UID. */
gpupool_error *api_get_claim(struct api_server *api, const char *name_space, const char *name,
                             const char *uid, json_t **out);

/* Of one of the "nodes" or "namespaces". `out` has room for a UID. */
gpupool_error *api_get_uid(struct api_server *api, const char *kind, const char *name, char *out);
