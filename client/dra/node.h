/* The node's claims and devices, which the driver's threads share.
 *
 * One lock guards them. It is held across calls to the daemon, so that a device's free memory and
 * its claims are seen at one moment, but never across a request to the API server or NVML. */
#pragma once

#include <pthread.h>

#include "client/dra/claim.h"

enum { MAX_DEVICES = 64 };

struct device {
    size_t ordinal;
    gpupool_device_properties properties;
    uint64_t reservable_bytes;
};

struct devices {
    struct device items[MAX_DEVICES];
    size_t count;
    uint64_t instance_id;
};

struct node {
    const struct options *options;
    gpupool_client *client;

    pthread_mutex_t lock;
    struct claim *claims; /* A list, the oldest first. */
    struct devices devices;
    bool needs_audit; /* The daemon's leases may differ from the claims'. */
};

/* Reads the stored claims. It does not call the daemon. */
gpupool_error *node_open(struct node *node, const struct options *options);

/* Asks the daemon. It needs no lock, and changes `out` only if it succeeds. */
gpupool_error *devices_read(gpupool_client *client, struct devices *out);

/* ---- With the lock held ---- */

struct claim *node_find_claim(const struct node *node, const char *uid);
void node_add_claim(struct node *node, struct claim *claim);

/* By the name under which it is published. */
gpupool_error *node_find_device(const struct node *node, const char *label,
                                const struct device **out);

/* Takes or adopts whichever of its leases the claim lacks, and then makes its containers' files. */
gpupool_error *node_hold_claim(struct node *node, struct claim *claim);

/* Frees all that this UID has. If the daemon cannot be told, a later audit ends the leases. */
gpupool_error *node_free_claim(struct node *node, const char *uid);

/* The UID of the claim that this driver took the lease for, or NULL if it is not the driver's. */
const char *node_claim_of_lease(const struct node *node, const gpupool_lease_info *lease);
