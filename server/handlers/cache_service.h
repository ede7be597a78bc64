/* What both transports share of the cache's calls that stream. */
#pragma once

#include "common/messages.h"
#include "server/node/value_streams.h"

struct keys_request decode_put(const PbPutValuesRequest *request);
struct keys_request decode_get(const PbGetValuesRequest *request);

/* Closes the stream, and ends its call with the error, which it takes, or else with the last
 * message of its RPC. */
void value_stream_finish(struct value_stream *stream, gpupool_error *error);
