/* What a journal's records say. This is a stored format; see format.h.
 *
 * A record is one of these structs, and then what its comment lists. Each text ends with a NUL.
 * Labels come last, as the texts of their keys and values in turn.
 *
 * A `serial` is unique in its journal, and other records refer to it. A `key` names a descriptor in
 * the vault, and 0 is none. Times are on the lease clock of the daemon that wrote them, apart from
 * `created_at`. */
#pragma once

#include <stdint.h>

enum record_kind {
    RECORD_DEVICE,
    RECORD_ACCOUNT,
    RECORD_RESERVATION,
    RECORD_LEASE,
    RECORD_EXTENT,
    RECORD_ALLOCATION,
    RECORD_HOLD,
    RECORD_MAPPING,
    RECORD_NAME,
    RECORD_NAME_USE,
    RECORD_RECEIPT,
    RECORD_NAMESPACE,
    RECORD_ENTRY,
    RECORD_KINDS,
};

/* They are numbered as in common/counters.h. */
enum { STORED_HEAPS = 4 };

/* A journal has exactly one. Then the device's UUID. */
struct stored_device {
    uint64_t instance_id, id_slot, is_host, granule_bytes;
    uint64_t layout_bytes[STORED_HEAPS]; /* The budgets that the pools' addresses were made for. */
    uint64_t pool_keys[STORED_HEAPS];
};

/* Then the tenant's name. */
struct stored_account {
    uint64_t serial, num_quota_refusals;
};

/* One that no lease refers to has ended. */
struct stored_reservation {
    uint64_t serial, account, size_bytes, pool_key, report_sequence;
    uint8_t is_external, was_measured, has_overrun, unused[5];
};

/* Then the text by which it is adopted, which may be empty, and its labels. Only a lease without a
 * parent refers to a reservation. */
struct stored_lease {
    uint64_t serial, account, reservation, id, parent_id, ttl, created_at, limit_bytes;
    uint8_t token_hash[32], has_token, unused[7];
};

/* Its key is its pool's, if one descriptor has all of that pool's memory. */
struct stored_extent {
    uint64_t reservation, heap, start, size, key;
};

enum { STORED_MAPPABLE = 1, STORED_WRAPPED = 2, STORED_SHARED = 4, STORED_SEALED = 8 };

/* Then its label and its element type. A plain one whose lease has no record is free. */
struct stored_allocation {
    uint64_t id;
    uint64_t owner; /* The lease of a plain one, and the account of a shared one. */
    uint64_t reservation;
    uint64_t start_or_key; /* Its address in its pool, or its dedicated memory's key. */
    uint64_t export_key;   /* Of a mappable one. */
    uint64_t size_bytes, element_size, session_id, epoch;
    uint32_t alignment;
    uint16_t heap, flags;
};

struct stored_hold {
    uint64_t lease_id, allocation_id, session_id, epoch;
};

/* Then its labels. */
struct stored_mapping {
    uint64_t account, allocation_id, lease_id, parent_lease_id, job_lease_id;
    uint64_t connection_key, is_answered;
};

/* Then its allocations' ids, its metadata, its text and its labels. */
struct stored_name {
    uint64_t serial, account, id, writer_id, created_at, linger;
    uint32_t count, metadata_bytes;
    uint8_t is_sealed, is_kept, is_evictable, unused[5];
};

/* What changes often of a sealed name, whose own record may be large. */
struct stored_name_use {
    uint64_t name, deadline, last_use;
};

/* Then the answer, which for a refusal is its message, and the request id. */
struct stored_receipt {
    uint64_t serial, account, expires_at, session_id, epoch;
    uint8_t fingerprint[32];
    uint32_t status, answer_bytes;
};

/* Of the cache. Then its name. */
struct stored_namespace {
    uint64_t serial, account;
};

/* Then its fragments and its key. One whose namespace has no record was cleared. */
struct stored_entry {
    uint64_t serial, name_space;
    uint32_t size_bytes, fragment_count;
};

/* In the device heap's shared pool. The whole extent beneath it is its tenant's. */
struct stored_fragment {
    uint64_t start, size;
};

/* The counters that nothing else implies. Only append to these lists. */
#define STORED_HEAP_COUNTERS(X) \
    X(peak_active_bytes) \
    X(peak_reserved_bytes) X(pool_hits) X(pool_misses) X(num_oom) X(extents_created)
#define STORED_ACTIVITY_COUNTERS(X) \
    X(host_to_device_transfers) \
    X(device_to_host_transfers) \
    X(total_transferred_bytes) \
    X(transfer_nanoseconds) \
    X(leases_granted) \
    X(leases_expired) \
    X(num_quota_refusals) \
    X(num_evictions) \
    X(evicted_bytes) \
    X(num_overruns) \
    X(cache_hits) \
    X(cache_misses) \
    X(cache_lookup_hits) \
    X(cache_lookup_misses) \
    X(cache_puts) \
    X(cache_failed_puts) \
    X(cache_evictions)

#define STORED_COUNTER(name) uint64_t name;

/* It comes with each transaction. A reader takes what a shorter one lacks for 0. */
struct summary {
    uint64_t now, has_failed, restore_count, event_count, external_baseline_bytes;
    struct {
        STORED_HEAP_COUNTERS(STORED_COUNTER)
    } heaps[STORED_HEAPS];
    STORED_ACTIVITY_COUNTERS(STORED_COUNTER)
};
