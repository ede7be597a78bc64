/* The ResourceSlice of one device. */
#pragma once

#include "client/dra/allocation.h"
#include "gpupool/gpupool.h"

/* A reservation's granule. The scheduler rounds a claim up to it. */
#define CAPACITY_STEP (2 * MIB)

struct offer {
    gpupool_device_properties properties;
    uint64_t bytes;
};

struct slice_name {
    char text[SUBDOMAIN_BYTES];
};
struct slice_name slice_name_of(const struct options *options, const struct offer *offer);

/* Here and below, a slice is as the API server gave it, or NULL. */
json_t *slice_describe(const struct options *options, const char *node_uid,
                       const struct offer *offer, const json_t *previous);

uint64_t slice_bytes(const json_t *slice);
bool slice_has_attributes(const json_t *slice, const struct offer *offer);

/* Whether it has the fields that let several claims share the device. */
bool slice_is_shared(const json_t *slice);
