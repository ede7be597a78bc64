/* Asynchronous copies. A transfer has a job for each server that it touches, and each server's
 * transfer thread runs its jobs in turn. */
#pragma once

#include "client/src/base/remote_range.h"

/* It can outlive its client, so it has a mutex of its own, which is taken after the client's. */
struct gpupool_transfer {
    /* These never change once it has started. */
    enum direction direction;
    struct remote_range *ranges; /* Those of one job lie together. */
    struct transfer_job *jobs;
    size_t job_count;

    _Atomic bool is_cancelled;

    pthread_mutex_t lock; /* It guards the rest. */
    pthread_cond_t has_ended;
    size_t jobs_left;
    gpupool_error *error;
    int descriptor; /* An eventfd, or -1 until one is asked for. */
};

/* ---- Without the client's lock ---- */

/* It uses the list of ranges as scratch space, and does not keep it. */
gpupool_error *transfer_start(gpupool_client *client, enum direction direction,
                              struct remote_range *ranges, size_t count, gpupool_transfer **out);
/* Whether it has ended by then. */
bool transfer_wait(gpupool_transfer *transfer, uint64_t deadline);
/* It becomes readable when the transfer ends. */
gpupool_error *transfer_descriptor(gpupool_transfer *transfer, int *out);
/* Waits for its end, destroys it, and gives its result. */
gpupool_error *transfer_finish(gpupool_transfer *transfer);

/* ---- With it ---- */

void transfers_cancel_all(struct server *server);
