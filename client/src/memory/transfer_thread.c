#include "client/src/memory/transfer_thread.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/src/base/background.h"
#include "client/src/memory/stream.h"

struct transfer_job {
    gpupool_transfer *transfer;
    const struct remote_range *ranges;
    size_t count;
    STAILQ_ENTRY(transfer_job) in_server;
};

/* The owner may destroy the transfer as soon as its mutex is dropped. */
static void end_job(gpupool_transfer *transfer, gpupool_error *error)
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

/* The job stays in the queue meanwhile, so that a client that closes can cancel it. */
static void run_first_job(struct server *server)
{
    INVARIANT(is_on_thread(server->transfer_thread.thread));
    const struct transfer_job *job = STAILQ_FIRST(&server->transfer_jobs);
    gpupool_transfer *transfer = job->transfer;
    client_unlock(server->client);
    gpupool_error *error =
        stream_ranges(transfer->direction, job->ranges, job->count, &transfer->is_cancelled);
    client_lock(server->client);
    INVARIANT(job == STAILQ_FIRST(&server->transfer_jobs));
    STAILQ_REMOVE_HEAD(&server->transfer_jobs, in_server);
    end_job(transfer, error);
}

/* It ends only once no job is left, since each has an owner who waits for it. */
static void *run_transfers(void *argument)
{
    struct server *server = argument;
    client_lock(server->client);
    for (;;) {
        if (!STAILQ_EMPTY(&server->transfer_jobs))
            run_first_job(server);
        else if (background_goes_on(&server->transfer_thread, server))
            background_wait(&server->transfer_thread, server, monotonic_ns() + HOUR);
        else
            break;
    }
    client_unlock(server->client);
    return NULL;
}

void transfers_cancel_all(struct server *server)
{
    INVARIANT(client_is_locked(server->client));
    struct transfer_job *job;
    STAILQ_FOREACH (job, &server->transfer_jobs, in_server)
        job->transfer->is_cancelled = true;
}

static void transfer_free(gpupool_transfer *transfer)
{
    if (transfer->descriptor >= 0)
        close(transfer->descriptor);
    pthread_cond_destroy(&transfer->has_ended);
    pthread_mutex_destroy(&transfer->lock);
    free(transfer->ranges);
    free(transfer->jobs);
    free(transfer);
}

/* Gathers each server's ranges, in their order. It uses up `unsorted`. */
static gpupool_error *make_jobs(gpupool_transfer *transfer, struct remote_range *unsorted,
                                size_t count)
{
    transfer->ranges = reallocarray(NULL, max_u64(count, 1), sizeof *transfer->ranges);
    if (!transfer->ranges)
        return error_no_memory();
    for (size_t done = 0; done < count;) {
        struct transfer_job *jobs =
            reallocarray(transfer->jobs, transfer->job_count + 1, sizeof *jobs);
        if (!jobs)
            return error_no_memory();
        transfer->jobs = jobs;
        const struct server *server = unsorted->server;
        size_t first = done, kept = 0;
        for (size_t i = 0; i < count - first; i++) {
            if (unsorted[i].server == server)
                transfer->ranges[done++] = unsorted[i];
            else
                unsorted[kept++] = unsorted[i];
        }
        jobs[transfer->job_count++] = (struct transfer_job){
            .transfer = transfer, .ranges = &transfer->ranges[first], .count = done - first};
    }
    transfer->jobs_left = transfer->job_count;
    return NULL;
}

/* All of its jobs or none. */
static gpupool_error *enqueue(gpupool_transfer *transfer)
{
    for (size_t i = 0; i < transfer->job_count; i++) {
        struct server *server = transfer->jobs[i].ranges->server;
        TRY(background_start(&server->transfer_thread, run_transfers, server));
    }
    for (size_t i = 0; i < transfer->job_count; i++) {
        struct server *server = transfer->jobs[i].ranges->server;
        STAILQ_INSERT_TAIL(&server->transfer_jobs, &transfer->jobs[i], in_server);
        background_wake(&server->transfer_thread);
    }
    return NULL;
}

gpupool_error *transfer_start(gpupool_client *client, enum direction direction,
                              struct remote_range *ranges, size_t count, gpupool_transfer **out)
{
    gpupool_transfer *transfer = malloc(sizeof *transfer);
    if (!transfer)
        return error_no_memory();
    *transfer = (gpupool_transfer){.direction = direction, .descriptor = -1};
    pthread_mutex_init(&transfer->lock, NULL);
    pthread_cond_init(&transfer->has_ended, NULL);

    gpupool_error *error = make_jobs(transfer, ranges, count);
    if (!error) {
        client_lock(client);
        error = enqueue(transfer);
        client_unlock(client);
    }
    if (error)
        transfer_free(transfer);
    else
        *out = transfer;
    return error;
}

bool transfer_wait(gpupool_transfer *transfer, uint64_t deadline)
{
    struct timespec until = to_timespec(deadline);
    pthread_mutex_lock(&transfer->lock);
    while (transfer->jobs_left && monotonic_ns() < deadline)
        pthread_cond_clockwait(&transfer->has_ended, &transfer->lock, CLOCK_MONOTONIC, &until);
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
