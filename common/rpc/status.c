#include "common/rpc/status.h"

#include <string.h>

#include "common/rpc/wire.h"
#include "google/rpc/error_details.pb-c.h"
#include "google/rpc/status.pb-c.h"

#define DETAILS_KEY "grpc-status-details-bin"
#define ERROR_INFO_URL "type.googleapis.com/google.rpc.ErrorInfo"
#define DOMAIN "gpupool"

grpc_status_code status_to_grpc(enum status status)
{
#define STATUS_CODE(name, code) GRPC_STATUS_##code,
    static const grpc_status_code codes[] = {STATUS_LIST(STATUS_CODE)};
    return codes[status];
}

grpc_metadata status_pack_trailer(const gpupool_error *error)
{
    uint8_t packed_info[128];
    Google__Rpc__ErrorInfo info = GOOGLE__RPC__ERROR_INFO__INIT;
    info.reason = (char *)status_name(error->status);
    info.domain = DOMAIN;

    Google__Protobuf__Any detail = GOOGLE__PROTOBUF__ANY__INIT;
    detail.type_url = ERROR_INFO_URL;
    detail.value =
        (ProtobufCBinaryData){google__rpc__error_info__pack(&info, packed_info), packed_info};

    Google__Rpc__Status status = GOOGLE__RPC__STATUS__INIT;
    status.code = (int32_t)status_to_grpc(error->status);
    status.message = (char *)error->message;
    status.n_details = 1;
    status.details = (Google__Protobuf__Any *[]){&detail};

    grpc_metadata trailer = {
        .key = grpc_slice_from_static_string(DETAILS_KEY),
        .value = grpc_slice_malloc(google__rpc__status__get_packed_size(&status)),
    };
    google__rpc__status__pack(&status, GRPC_SLICE_START_PTR(trailer.value));
    return trailer;
}

static enum status reason_in(const Google__Rpc__Status *status)
{
    enum status reason = STATUS_OK;
    for (size_t i = 0; status && i < status->n_details; i++) {
        const Google__Protobuf__Any *detail = status->details[i];
        if (strcmp(detail->type_url, ERROR_INFO_URL) != 0)
            continue;
        Google__Rpc__ErrorInfo *info = NULL;
        error_free(wire_unpack_flat(detail->value.data, detail->value.len,
                                    &google__rpc__error_info__descriptor, &info));
        if (info && strcmp(info->domain, DOMAIN) == 0)
            reason = status_from_name(info->reason);
        wire_free(info);
    }
    return reason;
}

enum status status_from_trailers(const grpc_metadata_array *trailers)
{
    for (size_t i = 0; i < trailers->count; i++) {
        const grpc_metadata *trailer = &trailers->metadata[i];
        if (grpc_slice_str_cmp(trailer->key, DETAILS_KEY) != 0)
            continue;
        Google__Rpc__Status *status = NULL;
        error_free(wire_unpack_flat(GRPC_SLICE_START_PTR(trailer->value),
                                    GRPC_SLICE_LENGTH(trailer->value),
                                    &google__rpc__status__descriptor, &status));
        enum status reason = reason_in(status);
        wire_free(status);
        return reason;
    }
    return STATUS_OK;
}
