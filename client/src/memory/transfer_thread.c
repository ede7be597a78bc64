#include "client/src/memory/transfer_thread.h"

#include <stdlib.h>

#include "client/src/base/background.h"
#include "client/src/memory/stream.h"

/* Only the transfer changes once it has started. */
struct copy {
    gpupool_transfer transfer;
    enum direction direction;
    struct remote_range *ranges; /* Those of one job lie together. */
    struct transfer_job *jobs;
    size_t job_count;
};

struct transfer_job {
    struct copy *copy;
    const struct remote_range *ranges;
    size_t count;
    STAILQ_ENTRY(transfer_job) in_server;
};

/* The job stays in the queue meanwhile, so that a client that closes can cancel it. */
static void run_first_job(struct server *server)
{
    INVARIANT(is_on_thread(server->transfer_thread.thread));
    const struct transfer_job *job = STAILQ_FIRST(&server->transfer_jobs);
    struct copy *copy = job->copy;
    client_unlock(server->client);
    gpupool_error *error =
        stream_ranges(copy->direction, job->ranges, job->count, &copy->transfer.is_cancelled);
    client_lock(server->client);
    INVARIANT(job == STAILQ_FIRST(&server->transfer_jobs));
    STAILQ_REMOVE_HEAD(&server->transfer_jobs, in_server);
    transfer_end_job(&copy->transfer, error);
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
        job->copy->transfer.is_cancelled = true;
}

static void copy_free(gpupool_transfer *transfer)
{
    struct copy *copy = CONTAINER_OF(transfer, struct copy, transfer);
    free(copy->ranges);
    free(copy->jobs);
    free(copy);
}

/* Gathers each server's ranges, in their order. It uses up `unsorted`. */
static gpupool_error *make_jobs(struct copy *copy, struct remote_range *unsorted, size_t count)
{
    copy->ranges = reallocarray(NULL, max_u64(count, 1), sizeof *copy->ranges);
    if (!copy->ranges)
        return error_no_memory();
    for (size_t done = 0; done < count;) {
        struct transfer_job *jobs = reallocarray(copy->jobs, copy->job_count + 1, sizeof *jobs);
        if (!jobs)
            return error_no_memory();
        copy->jobs = jobs;
        const struct server *server = unsorted->server;
        size_t first = done, kept = 0;
        for (size_t i = 0; i < count - first; i++) {
            if (unsorted[i].server == server)
                copy->ranges[done++] = unsorted[i];
            else
                unsorted[kept++] = unsorted[i];
        }
        jobs[copy->job_count++] = (struct transfer_job){
            .copy = copy, .ranges = &copy->ranges[first], .count = done - first};
    }
    copy->transfer.jobs_left = copy->job_count;
    return NULL;
}

/* All of its jobs or none. */
static gpupool_error *enqueue(struct copy *copy)
{
    for (size_t i = 0; i < copy->job_count; i++) {
        struct server *server = copy->jobs[i].ranges->server;
        TRY(background_start(&server->transfer_thread, run_transfers, server));
    }
    for (size_t i = 0; i < copy->job_count; i++) {
        struct server *server = copy->jobs[i].ranges->server;
        STAILQ_INSERT_TAIL(&server->transfer_jobs, &copy->jobs[i], in_server);
        background_wake(&server->transfer_thread);
    }
    return NULL;
}

gpupool_error *transfer_start(gpupool_client *client, enum direction direction,
                              struct remote_range *ranges, size_t count, gpupool_transfer **out)
{
    struct copy *copy = malloc(sizeof *copy);
    if (!copy)
        return error_no_memory();
    *copy = (struct copy){.direction = direction};
    transfer_init(&copy->transfer, copy_free);

    gpupool_error *error = make_jobs(copy, ranges, count);
    if (!error) {
        client_lock(client);
        error = enqueue(copy);
        client_unlock(client);
    }
    if (error)
        transfer_free(&copy->transfer);
    else
        *out = &copy->transfer;
    return error;
}
