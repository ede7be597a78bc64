/* Every RPC of the package, once. The messages' short names, the daemon's table of operations and
 * its gRPC methods all expand this list. */
#pragma once

/* X(service, Rpc, rpc, who may call it, shape). server/node/operations.h explains the last two.
 * The daemon looks a call's method up in this order, so the frequent ones come first. */
#define RPC_LIST(X) \
    X(MemoryService, Allocate, allocate, USER, UNARY) \
    X(MemoryService, Free, free, USER, UNARY) \
    X(DeviceService, GetMemoryStats, get_memory_stats, OBSERVER, UNARY) \
    X(LeaseService, RenewLeases, renew_leases, USER, UNARY) \
    X(MemoryService, Write, write, USER, UPLOAD) \
    X(MemoryService, Read, read, USER, STREAM) \
    X(MemoryService, Fill, fill, USER, UNARY) \
    X(MemoryService, Copy, copy, USER, STREAM)         /* It may hold a buffer. */ \
    X(CacheService, FindKeys, find_keys, USER, STREAM) /* It may queue for long. */ \
    X(CacheService, GetValues, get_values, USER, STREAM) \
    X(CacheService, PutValues, put_values, USER, UPLOAD) \
    X(CacheService, DeleteKeys, delete_keys, USER, STREAM) \
    X(LeaseService, AcquireLease, acquire_lease, USER, UNARY) \
    X(LeaseService, ReleaseLease, release_lease, USER, UNARY) \
    X(LeaseService, RevokeLease, revoke_lease, ADMIN, UNARY) \
    X(MemoryService, Hold, hold, USER, UNARY) \
    X(MemoryService, CreateMapTicket, create_map_ticket, MAPPER, UNARY) \
    X(MemoryService, OpenName, open_name, USER, STREAM) /* It may wait for long. */ \
    X(MemoryService, SealName, seal_name, USER, UNARY) \
    X(MemoryService, ListNames, list_names, USER, UNARY) \
    X(MemoryService, DeleteName, delete_name, USER, UNARY) \
    X(DeviceService, ListDevices, list_devices, OBSERVER, UNARY) \
    X(DeviceService, GetDeviceProperties, get_device_properties, OBSERVER, UNARY) \
    X(LeaseService, ListLeases, list_leases, USER, UNARY) \
    X(MemoryService, ListAllocations, list_allocations, USER, UNARY) \
    X(DeviceService, TrimPool, trim_pool, ADMIN, UNARY) \
    X(DeviceService, ResetPeakStats, reset_peak_stats, ADMIN, UNARY) \
    X(DeviceService, GetPoolLayout, get_pool_layout, USER, UNARY) \
    X(DeviceService, ListEvents, list_events, USER, UNARY) \
    /* A client whose role was lowered must still be able to end the calls that it had made. */ \
    X(SessionService, OpenSession, open_session, OBSERVER, UNARY) \
    X(SessionService, Fence, fence, OBSERVER, UNARY) \
    X(CacheService, ListNamespaces, list_namespaces, USER, UNARY) \
    X(CacheService, ClearNamespace, clear_namespace, USER, UNARY) \
    X(DeviceService, Drain, drain, ADMIN, UNARY) \
    X(LeaseService, ReportUsage, report_usage, USER, UNARY) \
    X(DeviceService, WatchMemoryStats, watch_memory_stats, OBSERVER, WATCH)
