/* A prepared claim, and the form in which it is stored. */
#pragma once

#include "client/dra/allocation.h"
#include "gpupool/gpupool.h"

enum { UUID_BYTES = 64, CLAIM_TOKEN_BYTES = 128 };

struct claim_name {
    char uid[UID_BYTES], name_space[LABEL_BYTES], name[SUBDOMAIN_BYTES];
};

/* All that a claim has on one device. */
struct share {
    char uuid[UUID_BYTES];
    uint64_t bytes;

    /* These are not stored. */
    gpupool_lease *lease; /* NULL while it is not held. */
    bool is_listed;       /* The daemon showed the lease in the audit that is under way. */
    uint64_t measured_bytes, reported_bytes, reported_at;
};

struct claim {
    struct claim_name id;
    char namespace_uid[UID_BYTES];
    char token[CLAIM_TOKEN_BYTES];
    struct share shares[MAX_RESULTS];
    size_t share_count;

    /* These are not stored. */
    uint64_t prepared_at;       /* When the kubelet last asked this process for it, or 0. */
    uint64_t files_instance_id; /* The daemon that its CDI file was written for. */
    bool is_unrestored;
    struct claim *next;
};

gpupool_error *claim_name_set(struct claim_name *out, const char *uid, const char *name_space,
                              const char *name);

/* NULL if it has none on that device. */
struct share *claim_share(struct claim *claim, const char *uuid);

/* Adds to its share of that device, which it makes if need be. */
gpupool_error *claim_add(struct claim *claim, const char *uuid, uint64_t bytes);

/* Whether a device is one of NVIDIA's, and not the host device. */
bool is_gpu(const char *uuid);

/* The text is from malloc. */
char *claim_encode(const struct claim *claim);
gpupool_error *claim_decode(const char *text, struct claim *out);
