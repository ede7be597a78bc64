/* Which devices of a fan-out have room for a request, and why the others do not. */
#pragma once

#include "client/src/fleet/fanout.h"

struct fit_request {
    uint64_t size_bytes; /* In whole granules. */
    gpupool_fit_options options;
    char device[80];       /* options.device, trimmed. */
    uint64_t device_index; /* The same, if it is a number; else UINT64_MAX. */
};

gpupool_error *fit_request_read(uint64_t size_bytes, const gpupool_fit_options *options,
                                struct fit_request *out);

/* A fan-out's filter: whether a server's devices could count, as far as its address tells. */
bool fit_request_includes(const struct server *server, const void *request);

/* How near a device comes to serving a request. Each verdict has passed the tests before it. */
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

/* Every device of a fan-out, the tightest first. A daemon with two addresses is there once. */
struct fits {
    const struct fit_request *request;
    const struct fanout *fanout;
    struct fit *list;
    size_t count;
};

/* The caller frees the list. */
gpupool_error *fits_judge(gpupool_client *client, const struct fit_request *request,
                          const struct fanout *fanout, struct fits *out);

/* How many devices come at least as near as `least`: one server's, or with NULL all. */
size_t fits_count(const struct fits *fits, const struct answer *answer, enum verdict least);

/* The most of them that could serve the request together. */
size_t fits_most_together(const struct fits *fits, enum verdict least);

/* Why too few devices fit. */
gpupool_error *fits_explain(const struct fits *fits);

/* NOT_FOUND if the request names a device, and no server that answered has it. */
gpupool_error *fits_check_named_device(const struct fits *fits);
