/* Which devices of a survey have room for a request, and why the others do not. */
#pragma once

#include "client/src/survey.h"

struct demand {
    uint64_t size_bytes; /* In whole granules. */
    gpupool_fit_options options;
    char device[80];       /* options.device, trimmed. */
    uint64_t device_index; /* The same, if it is a number; else UINT64_MAX. */
};

gpupool_error *demand_read(uint64_t size_bytes, const gpupool_fit_options *options,
                           struct demand *out);

/* Whether a server's devices could count, as far as its address tells. */
bool demand_includes(const struct server *server, const void *demand);

/* How near a device comes to serving a demand. Each verdict has passed the tests before it. */
enum verdict {
    VERDICT_UNSUITED, /* It fails a condition. */
    VERDICT_FAILED,
    VERDICT_TOO_SMALL, /* Even when it is empty. */
    VERDICT_FULL,
    VERDICT_CLOSED, /* Its server drains, or the caller is an observer. */
    VERDICT_OVER_QUOTA,
    VERDICT_FITS,
};

struct fit {
    const struct answer *answer;
    size_t position; /* In the answer's devices. */
    enum verdict verdict;
    uint64_t room_bytes;
};

static inline const PbDevice *fit_device(const struct fit *fit)
{
    return fit->answer->reply->devices[fit->position];
}

/* Every device of a survey, the tightest first. A daemon with two addresses is there once. */
struct fits {
    const struct demand *demand;
    const struct survey *survey;
    struct fit *list;
    size_t count;
};

/* The caller frees the list. */
gpupool_error *fits_judge(gpupool_client *client, const struct demand *demand,
                          const struct survey *survey, struct fits *out);

/* How many devices come at least as near as `least`: one server's, or with NULL all. */
size_t fits_count(const struct fits *fits, const struct answer *answer, enum verdict least);

/* The most of them that could serve the demand together. */
size_t fits_most_together(const struct fits *fits, enum verdict least);

/* Why too few devices fit. */
gpupool_error *fits_explain(const struct fits *fits);
