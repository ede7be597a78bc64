/* The limits of the wire, which both sides keep to. */
#pragma once

#include "common/base.h"

#define DEFAULT_PORT 7411

#define MAX_MESSAGE_BYTES (8 * MIB)
#define MAX_BATCH_ITEMS 4096
#define MAX_REQUEST_ID_BYTES 64
#define MAX_TOKEN_BYTES 4096
#define MAX_LABEL_BYTES 256
#define MAX_LABELS 16
#define MAX_STREAMS 1024
#define MAX_DIRECT_CONNECTIONS 4096
#define MAX_RINGS 256
#define MAX_LEASES 100000
#define MAX_ALLOCATIONS 2000000
#define MAX_NAME_BYTES 512
#define MAX_METADATA_BYTES (2 * MIB)
#define MAX_TENANT_METADATA_BYTES (256 * MIB)
#define MAX_NAMES 65536
#define MAX_EVICTABLE_ALLOCATIONS 16384
#define MAX_HOLDS 262144
#define MAX_DEDICATED 16384 /* Mappable and wrapped allocations. */
#define MAX_MAPPINGS 16384
#define MAX_KEPT_REQUEST_BYTES (64 * MIB) /* Unpacked, of the calls that may wait for a driver. */
#define MAX_TICKETS 4096
#define MAX_WRAPPED_BYTES TIB
#define MAX_REPORTED_BYTES (64 * TIB)
#define MAX_POSSIBLE_PARENTS 64
#define MAX_NAMESPACE_BYTES 512
#define MAX_NAMESPACES 4096 /* Of one tenant on one device. */
#define MAX_CACHE_KEY_BYTES 512
#define MAX_VALUE_BYTES GIB
#define MAX_CACHE_KEYS 16384
#define MAX_CACHE_REQUEST_BYTES MIB /* Packed, without any values. */
#define MAX_TENANTS 256             /* In the config, and in one device's statistics. */
#define MAX_DYNAMIC_TENANTS 65536
#define MAX_TENANT_NAME_BYTES 128
#define MAX_LEASE_KEY_BYTES 256
/* A longer lookup or delete waits in a queue. So many keys take about as long as the few dozen
 * items of another small batch. */
#define MAX_UNQUEUED_KEYS 512
/* How many of an allocation's leases and mappings a list gives. */
#define LISTED_HOLDERS 256
#define LISTED_MAPPINGS 8
#define MAX_ID (UINT64_C(1) << 53)

/* What stands before the token in the header `authorization`. */
#define BEARER "Bearer "

/* Its value is ID.EPOCH. */
#define SESSION_HEADER "gpupool-session"
#define SESSION_HEADER_BYTES 48
/* Marks a Write or a Read as a part of a copy that another call counts as a transfer. */
#define PART_HEADER "gpupool-part"

/* The payload of one message of a copy: fast, and within every stock client's limit. */
#define PIECE_BYTES MIB

/* Sizes round up to this, and it is the least alignment. */
#define BLOCK_UNIT_BYTES UINT64_C(256)
#define MAX_ALIGNMENT (2 * MIB)
/* Beyond this a size is nonsense, and below it rounding cannot overflow. */
#define MAX_SIZE_BYTES (UINT64_C(1) << 62)

#define DEFAULT_TTL (15 * SECOND)
#define MIN_TTL SECOND
#define MAX_TTL (24 * HOUR)
#define MAX_TIMEOUT (24 * HOUR * 365)
#define DEFAULT_LINGER HOUR
#define MAX_TICKET_TTL MINUTE
/* A daemon hangs up on a connection that has not finished its handshake after this long. */
#define HANDSHAKE_LIMIT (10 * SECOND)
/* And it gives up on a call that has waited this long for its client. */
#define STALL_LIMIT (30 * SECOND)
#define USAGE_REPORT_LIFETIME (10 * SECOND)
