/* The wire's messages under short names, and what both sides need to speak of them. */
#pragma once

#include "common/base.h"
#include "common/rpc_list.h"
#include "gpupool/v1/cache.pb-c.h"
#include "gpupool/v1/device.pb-c.h"
#include "gpupool/v1/lease.pb-c.h"
#include "gpupool/v1/map.pb-c.h"
#include "gpupool/v1/memory.pb-c.h"
#include "gpupool/v1/session.pb-c.h"
#include "grpc/health/v1/health.pb-c.h"

/* Gives a message the name PbName, and a function pb_name() that returns an empty one. */
#define PB_MESSAGE(Name, name) \
    typedef Gpupool__V1__##Name Pb##Name; \
    static inline Pb##Name pb_##name(void) \
    { \
        Pb##Name message; \
        gpupool__v1__##name##__init(&message); \
        return message; \
    }
#define PB_TYPE(name) (&gpupool__v1__##name##__descriptor)

#define PB_RPC(service, Rpc, rpc, ...) \
    PB_MESSAGE(Rpc##Request, rpc##_request) \
    PB_MESSAGE(Rpc##Response, rpc##_response) \
    static const char path_##rpc[] = "/gpupool.v1." #service "/" #Rpc;
RPC_LIST(PB_RPC)

PB_MESSAGE(Device, device)
PB_MESSAGE(DeviceProperties, device_properties)
PB_MESSAGE(MemoryStats, memory_stats)
PB_MESSAGE(HeapStats, heap_stats)
PB_MESSAGE(ExtendedStats, extended_stats)
PB_MESSAGE(CalStatus, cal_status)
PB_MESSAGE(Extent, extent)
PB_MESSAGE(Block, block)
PB_MESSAGE(Event, event)
PB_MESSAGE(Holder, holder)
PB_MESSAGE(UnheldName, unheld_name)
PB_MESSAGE(Lease, lease)
PB_MESSAGE(Process, process)
PB_MESSAGE(Allocation, allocation)
PB_MESSAGE(AllocationSpec, allocation_spec)
PB_MESSAGE(Range, range)
PB_MESSAGE(Mapping, mapping)
PB_MESSAGE(Name, name)
PB_MESSAGE(Namespace, namespace)
PB_MESSAGE(MapRequest, map_request)
PB_MESSAGE(MapResponse, map_response)
PB_MESSAGE(TenantStats, tenant_stats)

/* Every map of labels has entries of this shape, on the wire and in C. */
typedef Gpupool__V1__Lease__LabelsEntry PbLabel;
typedef Gpupool__V1__Heap PbHeap;
typedef Google__Protobuf__Duration PbDuration;
typedef Google__Protobuf__Timestamp PbTimestamp;
typedef Grpc__Health__V1__HealthCheckRequest PbHealthRequest;
typedef Grpc__Health__V1__HealthCheckResponse PbHealthResponse;

#define OPEN_MODE(name) GPUPOOL__V1__OPEN_MODE__OPEN_MODE_##name
#define CALL_OUTCOME(name) GPUPOOL__V1__CALL_OUTCOME__CALL_OUTCOME_##name
#define DESCRIPTOR_KIND(name) GPUPOOL__V1__DESCRIPTOR_KIND__DESCRIPTOR_KIND_##name

#define HEALTH_CHECK_PATH "/grpc.health.v1.Health/Check"
#define HEALTH_WATCH_PATH "/grpc.health.v1.Health/Watch"
#define HEALTH_STATUS(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name
#define LIVENESS_SERVICE "liveness"

/* The numbers of the `data` fields, which travel without passing through protobuf-c. */
enum { WRITE_DATA_FIELD = 2, READ_DATA_FIELD = 1, PUT_DATA_FIELD = 4, GET_DATA_FIELD = 2 };

static inline PbDuration pb_duration(uint64_t ns)
{
    PbDuration duration = GOOGLE__PROTOBUF__DURATION__INIT;
    duration.seconds = (int64_t)(ns / SECOND);
    duration.nanos = (int32_t)(ns % SECOND);
    return duration;
}

static inline PbTimestamp pb_timestamp(uint64_t ns)
{
    PbTimestamp time = GOOGLE__PROTOBUF__TIMESTAMP__INIT;
    time.seconds = (int64_t)(ns / SECOND);
    time.nanos = (int32_t)(ns % SECOND);
    return time;
}

/* UINT64_MAX for what is negative, malformed or too large. */
static inline uint64_t pb_nanoseconds(int64_t seconds, int32_t nanos)
{
    if ((uint64_t)seconds >= INT64_MAX / SECOND || (uint64_t)nanos >= SECOND)
        return UINT64_MAX;
    return (uint64_t)seconds * SECOND + (uint64_t)nanos;
}

/* A Duration or a Timestamp in nanoseconds. An absent one is 0. */
#define PB_NANOSECONDS(time) ((time) ? pb_nanoseconds((time)->seconds, (time)->nanos) : 0)
