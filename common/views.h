/* The fields of the published views of the counters, as X(their name, the wire's name). */
#pragma once

/* DotCompute's, apart from LastUpdate. */
#define EXTENDED_INTEGERS(X) \
    X(TotalMemoryBytes, total_memory_bytes) \
    X(UsedMemoryBytes, used_memory_bytes) \
    X(PeakMemoryUsageBytes, peak_memory_usage_bytes) \
    X(AvailableMemoryBytes, available_memory_bytes) \
    X(PooledMemoryBytes, pooled_memory_bytes) \
    X(PinnedMemoryBytes, pinned_memory_bytes) \
    X(UnifiedMemoryBytes, unified_memory_bytes) \
    X(AllocationCount, allocation_count) \
    X(DeallocationCount, deallocation_count) \
    X(PoolHits, pool_hits) \
    X(PoolMisses, pool_misses) \
    X(HostToDeviceTransfers, host_to_device_transfers) \
    X(DeviceToHostTransfers, device_to_host_transfers) \
    X(TotalTransferredBytes, total_transferred_bytes)

#define EXTENDED_REALS(X) \
    X(PoolEfficiency, pool_efficiency) \
    X(MemoryFragmentation, memory_fragmentation) \
    X(AverageBandwidth, average_bandwidth)

/* CAL's, in its order. */
#define CAL_FIELDS(X) \
    X(availLocalRAM, avail_local_ram) \
    X(availUncachedRemoteRAM, avail_uncached_remote_ram) \
    X(availCachedRemoteRAM, avail_cached_remote_ram) \
    X(availVisibleHeap, avail_visible_heap) \
    X(availInvisibleHeap, avail_invisible_heap) \
    X(availDirectHeap, avail_direct_heap) \
    X(availCoherentHeap, avail_coherent_heap) \
    X(availRemoteSharedHeap, avail_remote_shared_heap) \
    X(availCachedRemoteSharedHeap, avail_cached_remote_shared_heap) \
    X(largestBlockVisibleHeap, largest_block_visible_heap) \
    X(largestBlockInvisibleHeap, largest_block_invisible_heap) \
    X(largestBlockRemoteHeap, largest_block_remote_heap) \
    X(largestBlockCachedRemoteHeap, largest_block_cached_remote_heap) \
    X(largestBlockDirectHeap, largest_block_direct_heap) \
    X(largestBlockCoherentHeap, largest_block_coherent_heap) \
    X(largestBlockRemoteSharedHeap, largest_block_remote_shared_heap) \
    X(largestBlockCachedRemoteSharedHeap, largest_block_cached_remote_shared_heap)
