/* What a daemon finds in its vault as it starts, and which device gets what. The functions come in
 * this order, and do nothing without --vault. Only inheritance_accept changes the vault. */
#pragma once

#include "server/daemon/daemon.h"

/* One device's journal. */
struct bequest {
    struct saved *saved;
    struct device_past past;
    bool has_heir;
    size_t heir; /* The device's index now. */
};

/* It starts zeroed. */
struct inheritance {
    struct bequest bequests[MAX_DEVICES];
    size_t count;
};

/* Connects to the vault, and reads its journals. */
gpupool_error *inheritance_open(struct inheritance *inheritance, struct daemon *daemon);

/* Finds each journal's device, decides which devices the vault keeps, and completes their configs.
 */
gpupool_error *inheritance_share_out(struct inheritance *inheritance, struct daemon *daemon,
                                     struct backend **backends, struct device_config *configs,
                                     size_t count);
/* NULL if that device has none. */
struct device_past *inheritance_past_of(struct inheritance *inheritance, size_t index);

/* For a state that cannot be restored: has the vault keep it, and adds what the operator can do to
 * the error, which it takes. */
gpupool_error *inheritance_refuse(struct daemon *daemon, gpupool_error *error);
/* Once every device is open: logs what came back and what did not, and frees the latter. */
gpupool_error *inheritance_accept(struct inheritance *inheritance, struct daemon *daemon);

void inheritance_close(struct inheritance *inheritance);
