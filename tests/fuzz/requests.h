/* What the parts of the fuzzer of requests share. */
#pragma once

#include "tests/fuzz/rig.h"

enum { MAX_KNOWN = 64 };

/* What replies have told, for later requests to use. Much of it may have ended since. */
struct known {
    size_t count;
    struct thing {
        uint64_t id, lease_id, size_bytes;
        enum who owner;
        uint64_t closed_epoch; /* Of a session: no call up to this one may succeed any more. */
    } items[MAX_KNOWN];
};

extern struct memory {
    struct known leases, allocations, sessions;
    char page_token[64];
    uint8_t ticket[TICKET_BYTES];
    bool is_ticket_to_wrap;
    uint64_t read_bytes;
} memory;

/* Every byte of a caller's values in the cache. */
static inline uint8_t value_byte_of(enum who who)
{
    return (uint8_t)(0xC0 + who);
}

/* ---- compose.c ---- */

/* One call's requests, and what is known of them. */
struct draft {
    struct input *input;
    enum who who;
    const struct thing *lease, *allocation; /* The last that were named. */
    struct thing *session;
    uint64_t epoch;
    uint64_t range_bytes, total_range_bytes;
    size_t key_count;
    uint64_t unsent_value_bytes;
    bool has_sent_keys; /* So a put's further messages have only data. */
    bool names_foreign_lease, has_request_id, is_damaged;
};

/* Any message of the type, and most likely one that makes sense. */
struct rpc_buffer compose(struct draft *draft, const ProtobufCMessageDescriptor *type);

/* Names a session and an epoch in the draft, and writes the header that joins it. */
void compose_session(struct draft *draft, char *header, size_t size);

/* ---- inspect.c ---- */

const struct thing *known_find(const struct known *known, uint64_t id);
/* Checks a reply, and remembers what it gives. */
void inspect_reply(const struct script *script, struct rpc_buffer *reply);
/* For a method that has none of its own too. */
const ProtobufCMessageDescriptor *request_type_of(const struct rpc_method *method);
