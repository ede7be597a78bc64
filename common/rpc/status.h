/* An error as a call's status: a gRPC code, and a trailer that gives gpupool's exact reason. */
#pragma once

#include "common/error.h"
#include "common/rpc/grpc_api.h"

grpc_status_code status_to_grpc(enum status status);

/* The trailer that carries an error's reason. The caller unrefs its value. */
grpc_metadata status_pack_trailer(const gpupool_error *error);

/* The reason that a gpupool server put in the trailers, or STATUS_OK if none did. */
enum status status_from_trailers(const grpc_metadata_array *trailers);
