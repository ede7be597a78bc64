/* Moving bytes between this process and any number of ranges on one server. */
#pragma once

#include "client/src/client.h"

enum direction { TO_DEVICE, TO_HOST };

/* A range of device memory, which is not empty. It holds no reference, so a free by another thread
 * just fails it. */
struct place {
    struct server *server;
    uint64_t lease_id, allocation_id, offset, size_bytes;
    char *host; /* The other side, if that is in this process. */
};

/* With the lock held. */
gpupool_error *place_find(gpupool_client *client, const void *pointer, size_t size,
                          const void *host, struct place *out);
/* The part of a place from `offset` on, at most `most` bytes long. */
struct place place_part(struct place place, uint64_t offset, uint64_t most);
PbRange place_range(const struct place *place);

/* The places are on one server. Setting *is_cancelled, which may be NULL, ends it early. */
gpupool_error *scatter(enum direction direction, const struct place *places, size_t count,
                       const _Atomic bool *is_cancelled);
