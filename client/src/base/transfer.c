#include "client/src/base/transfer.h"

#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

void transfer_init(gpupool_transfer *transfer, void (*free_work)(gpupool_transfer *transfer))
{
    *transfer = (gpupool_transfer){.free_work = free_work, .descriptor = -1};
    pthread_mutex_init(&transfer->lock, NULL);
    condition_init(&transfer->has_ended);
}

void transfer_free(gpupool_transfer *transfer)
{
    if (transfer->descriptor >= 0)
        close(transfer->descriptor);
    pthread_cond_destroy(&transfer->has_ended);
    pthread_mutex_destroy(&transfer->lock);
    transfer->free_work(transfer);
}

void transfer_end_job(gpupool_transfer *transfer, gpupool_error *error)
{
    pthread_mutex_lock(&transfer->lock);
    transfer->error = error_first(transfer->error, error);
    SUBTRACT(transfer->jobs_left, 1);
    if (transfer->jobs_left == 0) {
        if (transfer->descriptor >= 0)
            eventfd_write(transfer->descriptor, 1);
        pthread_cond_broadcast(&transfer->has_ended);
    }
    pthread_mutex_unlock(&transfer->lock);
}

void transfer_cancel(gpupool_transfer *transfer)
{
    pthread_mutex_lock(&transfer->lock);
    transfer->is_cancelled = true;
    bool is_withdrawn = transfer->jobs_left && transfer->withdraw && transfer->withdraw(transfer);
    pthread_mutex_unlock(&transfer->lock);
    if (is_withdrawn)
        transfer_end_job(transfer, error_new(STATUS_CANCELLED, "it was cancelled before it began"));
}

bool transfer_wait(gpupool_transfer *transfer, uint64_t deadline)
{
    pthread_mutex_lock(&transfer->lock);
    while (transfer->jobs_left && monotonic_ns() < deadline)
        condition_wait(&transfer->has_ended, &transfer->lock, deadline);
    bool has_ended = transfer->jobs_left == 0;
    pthread_mutex_unlock(&transfer->lock);
    return has_ended;
}

gpupool_error *transfer_descriptor(gpupool_transfer *transfer, int *out)
{
    gpupool_error *error = NULL;
    pthread_mutex_lock(&transfer->lock);
    if (transfer->descriptor < 0) {
        unsigned initial_value = transfer->jobs_left ? 0 : 1;
        transfer->descriptor = eventfd(initial_value, EFD_CLOEXEC | EFD_NONBLOCK);
    }
    if (transfer->descriptor < 0)
        error = error_new(STATUS_LIMIT_EXCEEDED, "cannot make a descriptor: %s", strerror(errno));
    else
        *out = transfer->descriptor;
    pthread_mutex_unlock(&transfer->lock);
    return error;
}

gpupool_error *transfer_finish(gpupool_transfer *transfer)
{
    pthread_mutex_lock(&transfer->lock);
    while (transfer->jobs_left)
        pthread_cond_wait(&transfer->has_ended, &transfer->lock);
    pthread_mutex_unlock(&transfer->lock);
    gpupool_error *error = transfer->error;
    transfer_free(transfer);
    return error;
}
