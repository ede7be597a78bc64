/* Write: the next chunk is received while one is being written. Chunks take effect in their order,
 * so two are written at once only if they touch different bytes.
 *
 * The bytes stay where the adapter received them. It embeds a write_call in a state of its own,
 * which has a place for a message in each of the CHUNKS_AT_ONCE slots. */
#pragma once

#include "server/node/chunk.h"

struct write_call;

/* They may be called under a lock. */
struct write_ops {
    /* Receives the next message into an empty slot, and later calls write_on_received. */
    void (*receive)(struct write_call *call, size_t slot);
    /* Passes the ranges and the bytes of that message to write_accept. */
    gpupool_error *(*decode)(struct write_call *call, size_t slot);
    /* Empties the slot, if it has a message. */
    void (*clear)(struct write_call *call, size_t slot);
    /* Ends the call, and takes the error. A receive may still be under way. */
    void (*finish)(struct write_call *call, gpupool_error *error, uint64_t written_bytes);
    /* Nothing is under way any more. */
    void (*destroy)(struct write_call *call);
};

enum slot_state { SLOT_EMPTY, SLOT_RECEIVING, SLOT_WAITING, SLOT_WRITING };

struct write_call {
    struct caller caller;
    const struct write_ops *ops;
    _Atomic uint64_t counted_on;

    uv_mutex_t lock;
    struct write_slot {
        struct chunk chunk;
        struct write_call *call;
        enum slot_state state;
    } slots[CHUNKS_AT_ONCE];
    bool has_all_messages, is_answered;
    uint64_t written_bytes;
    gpupool_error *error;
};

void node_write(struct write_call *call, const struct caller *caller, const struct write_ops *ops);

/* With no lock held. No message means that the writer has finished or gone. */
void write_on_received(struct write_call *call, bool has_message);

/* It copies the ranges. The bytes must last until the slot is cleared. */
gpupool_error *write_accept(struct write_call *call, size_t slot, struct range_list ranges,
                            struct iov_reader bytes);
