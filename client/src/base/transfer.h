/* The end of work that goes on in the background, such as a copy or a batch of the cache. */
#pragma once

#include "client/src/base/state.h"

/* It can outlive its client, so it has a mutex of its own, which is taken after the client's. */
struct gpupool_transfer {
    void (*free_work)(gpupool_transfer *transfer); /* Frees the struct that this is a part of. */
    /* Or NULL. Takes its only job out of a queue, unless that has begun. It runs under the lock,
     * and only before the end. */
    bool (*withdraw)(gpupool_transfer *transfer);
    _Atomic bool is_cancelled;

    pthread_mutex_t lock; /* It guards the rest. */
    pthread_cond_t has_ended;
    size_t jobs_left; /* Its maker sets it, before any job starts. */
    gpupool_error *error;
    int descriptor; /* An eventfd, or -1 until one is asked for. */
};

void transfer_init(gpupool_transfer *transfer, void (*free_work)(gpupool_transfer *transfer));
/* For one that never started. */
void transfer_free(gpupool_transfer *transfer);

/* Takes the error. After the last job, the owner may destroy the transfer at any moment. */
void transfer_end_job(gpupool_transfer *transfer, gpupool_error *error);

/* ---- Without the client's lock ---- */

void transfer_cancel(gpupool_transfer *transfer);
/* Whether it has ended by then. */
bool transfer_wait(gpupool_transfer *transfer, uint64_t deadline);
/* It becomes readable when the transfer ends. */
gpupool_error *transfer_descriptor(gpupool_transfer *transfer, int *out);
/* Waits for its end, destroys it, and gives its result. */
gpupool_error *transfer_finish(gpupool_transfer *transfer);
