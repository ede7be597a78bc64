#include "common/rpc/direct/flat_stats.h"

#include <string.h>

#include "common/rpc/wire.h"

enum { SAMPLED_AT_FIELD = 3 };

void flat_stats_pack(const PbMemoryStats *stats, struct flat_stats *out)
{
    const ProtobufCMessageDescriptor *type = PB_TYPE(memory_stats);
    *out = (struct flat_stats){.values[SAMPLED_AT_FIELD] = PB_NANOSECONDS(stats->sampled_at)};
    for (size_t i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        INVARIANT(field->id < FLAT_STATS_COUNT);
        if (field->type == PROTOBUF_C_TYPE_UINT64)
            memcpy(&out->values[field->id], (const char *)stats + field->offset, sizeof(uint64_t));
    }
}

gpupool_error *flat_stats_unpack(const void *bytes, size_t size, PbGetMemoryStatsResponse **out)
{
    const ProtobufCMessageDescriptor *type = PB_TYPE(memory_stats);
    struct {
        PbGetMemoryStatsResponse reply;
        PbMemoryStats stats;
        PbTimestamp sampled_at;
    } *whole = wire_new(sizeof *whole);
    if (!whole)
        return error_no_memory();
    struct flat_stats flat = {{0}};
    memcpy(&flat, bytes, min_u64(size, sizeof flat));

    whole->stats = pb_memory_stats();
    for (size_t i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (field->type == PROTOBUF_C_TYPE_UINT64)
            memcpy((char *)&whole->stats + field->offset, &flat.values[field->id],
                   sizeof(uint64_t));
    }
    whole->sampled_at = pb_timestamp(flat.values[SAMPLED_AT_FIELD]);
    whole->stats.sampled_at = &whole->sampled_at;
    whole->reply = pb_get_memory_stats_response();
    whole->reply.stats = &whole->stats;
    *out = &whole->reply;
    return NULL;
}
