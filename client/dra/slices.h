/* Keeps the node's ResourceSlices equal to its offers, from a thread of its own. */
#pragma once

#include "client/dra/node.h"
#include "client/dra/slice.h"

/* The devices that take new pods. */
struct offers {
    struct offer items[MAX_DEVICES];
    size_t count;
};

struct slices;

/* It changes nothing before the first offers. */
gpupool_error *slices_start(const struct options *options, struct slices **out);

/* Neither blocks. */
void slices_offer(struct slices *slices, const struct offers *offers);
void slices_check_soon(struct slices *slices);

/* Until the offers so far have been published, or the API server has failed or is slow. */
void slices_await(struct slices *slices);
