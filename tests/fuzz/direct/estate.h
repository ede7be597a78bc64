/* What one tenant has in the daemon, and what each byte of it should be. */
#pragma once

#include "tests/fuzz/rig.h"

enum { SECRET_BYTES = 8 };

#define VALUES_NAMESPACE "values"

/* Unless it is certain, a call that names the block may fail or not. */
enum presence { BLOCK_IS_GONE, BLOCK_IS_THERE, BLOCK_IS_UNCERTAIN };

struct holding {
    uint64_t lease_id, id, size_bytes;
    enum presence presence;
    uint8_t *bytes; /* What it should hold. */
};

struct estate {
    enum who owner;
    uint64_t session_id, closed_epoch;
    struct holding holdings[RIG_DEVICES]; /* A lease and a block on each device. */
    uint32_t put_keys; /* A bit for each key that it has tried to put, and not deleted since. */
};

/* Gives each tenant a secret that follows from the whole input, which thus cannot contain it. */
void secrets_choose(struct input input);
/* New bytes each time, with the owner's secret all over them. */
void secrets_fill(enum who owner, uint8_t *bytes, size_t size);
/* The same, but the bytes follow from `first_word`. */
void secrets_fill_from(enum who owner, uint64_t first_word, uint8_t *bytes, size_t size);
void secrets_require_none_but(enum who owner, const uint8_t *bytes, size_t size);

uint64_t take_size(struct input *input);

/* Through the gRPC handlers. The blocks are filled with the owner's secret, and its
 * namespace is empty. */
void estate_open(struct estate *estate, enum who owner, struct input *input);
void estate_close(struct estate *estate);
void estate_release_lease(struct holding *holding);
/* Gives the outcome, or UNSPECIFIED if the fence has to wait. */
int estate_fence(struct estate *estate, uint64_t epoch, bool waits);

/* For a new block, which should be all zero. */
void holding_replace(struct holding *holding, uint64_t id, uint64_t size_bytes);
/* For a range in which a call may have changed any bytes. */
void holding_accept(struct holding *holding, uint64_t offset, uint64_t size_bytes);

/* Requires that the devices hold just what they should. */
void estate_check(const struct estate *estate);
