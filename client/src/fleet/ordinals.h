/* The client's numbers for the devices of all its servers. An ordinal is given once, and then means
 * the same device for as long as the client lasts. Call all of this without the lock. */
#pragma once

#include "client/src/fleet/fanout.h"

struct known_device {
    struct server *server;
    bool is_placeholder; /* It stands for a server that has not answered yet. */
    gpupool_device_properties properties;
};

/* A device as the wire names it. */
struct device_name {
    struct server *server;
    char text[64];
};

/* Asks the servers for their devices, and numbers those that are new. Destroy the fan-out whatever
 * the result. */
gpupool_error *ordinals_list_devices(gpupool_client *client, struct fanout_filter filter,
                                     uint32_t holder_count, struct fanout *out);

/* Asks all servers, and gives the number of ordinals. */
gpupool_error *ordinals_count(gpupool_client *client, size_t *out);

/* By a UUID, or with one server by an index. It asks the servers only if none is known by that. */
gpupool_error *device_find(gpupool_client *client, const char *name, size_t *out);

/* Whether the ordinal exists. It asks the servers only if no device is known yet. */
gpupool_error *device_require(gpupool_client *client, size_t device);

/* What is known of a device. If its server has still not answered, that is the error, and *out is
 * its placeholder. Without any such ordinal, *out has no server. */
gpupool_error *device_look_up(gpupool_client *client, size_t device, struct known_device *out);

struct device_name device_name_of(const struct known_device *device);
/* The two together. */
gpupool_error *device_resolve(gpupool_client *client, size_t device, struct device_name *out);
