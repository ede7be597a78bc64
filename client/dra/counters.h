/* What the driver counts. Any thread may change these, and the metrics read them with no lock. */
#pragma once

#include <stdint.h>

#define DRA_COUNTERS(X) \
    X(claims, "gauge", "Claims that are prepared") \
    X(unrestored_claims, "gauge", "Prepared claims that lack a reservation or a file") \
    X(published_devices, "gauge", "Devices on offer to the scheduler") \
    X(published_bytes, "gauge", "Their capacity") \
    X(daemon_up, "gauge", "1 if the daemon last answered") \
    X(slices_current, "gauge", "1 if the last try to publish succeeded") \
    X(feature_gate_missing, "gauge", "1 if the API server drops the fields that share a device") \
    X(registered, "gauge", "1 if the kubelet last said that it has registered the driver") \
    X(prepares_total, "counter", "Claims that the kubelet asked to prepare") \
    X(prepare_failures_total, "counter", "Those of them that failed") \
    X(unprepares_total, "counter", "Claims that the kubelet asked to unprepare") \
    X(unprepare_failures_total, "counter", "Those of them that failed") \
    X(restored_leases_total, "counter", "Leases adopted or taken again after a restart or a loss") \
    X(freed_leases_total, "counter", "Leases ended because they belonged to no prepared claim") \
    X(freed_claims_total, "counter", "Claims freed without a word from the kubelet") \
    X(cleared_tenants_total, "counter", "Deleted namespaces whose names and cache were removed") \
    X(surveys_total, "counter", "Looks at the daemon") \
    X(sweeps_total, "counter", "Finished searches for deleted claims and namespaces") \
    X(slice_writes_total, "counter", "ResourceSlices written or deleted") \
    X(api_failures_total, "counter", "Requests that the API server refused or did not answer") \
    X(usage_reports_total, "counter", "Reports of direct CUDA use that the daemon took")

#define DRA_COUNTER_MEMBER(name, type, help) _Atomic uint64_t name;
struct dra_counters {
    DRA_COUNTERS(DRA_COUNTER_MEMBER)
    _Atomic uint64_t surveyed_at;
};

extern struct dra_counters dra_counters;
