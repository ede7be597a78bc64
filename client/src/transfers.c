/* Asynchronous copies. A transfer has a part for each server, whose courier runs them in turn. */
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/src/decode.h"
#include "client/src/scatter.h"

/* It can outlive its client, so it has a lock of its own. */
struct gpupool_transfer {
    enum direction direction;
    struct place *places; /* Those of one part lie together. */
    struct transfer_part *parts;
    _Atomic bool is_cancelled;

    pthread_mutex_t lock;
    pthread_cond_t has_ended;
    size_t parts_left;
    gpupool_error *error;
    int descriptor;
};

struct transfer_part {
    gpupool_transfer *transfer;
    const struct place *places;
    size_t count;
    STAILQ_ENTRY(transfer_part) in_server;
};

/* Its owner may destroy the transfer as soon as the lock is dropped. */
static void end_part(struct transfer_part *part, gpupool_error *error)
{
    gpupool_transfer *transfer = part->transfer;
    pthread_mutex_lock(&transfer->lock);
    transfer->error = error_first(transfer->error, error);
    if (--transfer->parts_left == 0) {
        if (transfer->descriptor >= 0)
            eventfd_write(transfer->descriptor, 1);
        pthread_cond_broadcast(&transfer->has_ended);
    }
    pthread_mutex_unlock(&transfer->lock);
}

static void *carry(void *argument)
{
    struct server *server = argument;
    client_lock(server->client);
    for (struct transfer_part *part;
         (part = STAILQ_FIRST(&server->parts)) || background_goes_on(&server->courier, server);) {
        if (!part) {
            background_wait(&server->courier, server->client, monotonic_ns() + HOUR);
            continue;
        }
        client_unlock(server->client);
        gpupool_error *error = scatter(part->transfer->direction, part->places, part->count,
                                       &part->transfer->is_cancelled);
        client_lock(server->client);
        STAILQ_REMOVE_HEAD(&server->parts, in_server);
        end_part(part, error);
    }
    client_unlock(server->client);
    return NULL;
}

void transfers_cancel_all(struct server *server)
{
    struct transfer_part *part;
    STAILQ_FOREACH (part, &server->parts, in_server)
        part->transfer->is_cancelled = true;
}

static void transfer_free(gpupool_transfer *transfer)
{
    if (transfer->descriptor >= 0)
        close(transfer->descriptor);
    pthread_cond_destroy(&transfer->has_ended);
    pthread_mutex_destroy(&transfer->lock);
    free(transfer->places);
    free(transfer->parts);
    free(transfer);
}

/* Returns how many are not empty. */
static gpupool_error *locate_all(gpupool_client *client, enum direction direction,
                                 const gpupool_piece *pieces, size_t count, struct place *out,
                                 size_t *out_count)
{
    gpupool_error *error = NULL;
    *out_count = 0;
    for (size_t i = 0; i < count && !error; i++) {
        const void *host = direction == TO_DEVICE ? pieces[i].source : pieces[i].target;
        const void *pointer = direction == TO_DEVICE ? pieces[i].target : pieces[i].source;
        if (pieces[i].size == 0)
            continue;
        client_lock(client);
        error = host ? place_find(client, pointer, pieces[i].size, host, &out[(*out_count)++])
                     : error_new(STATUS_INVALID_ARGUMENT, "its host memory is NULL");
        client_unlock(client);
        if (error)
            error = error_wrap(error, "piece %zu", i);
    }
    return error;
}

/* Gathers each server's places, in their order. It uses up `unsorted`. */
static gpupool_error *make_parts(gpupool_transfer *transfer, struct place *unsorted, size_t count)
{
    for (size_t done = 0, left = count; left;) {
        struct transfer_part *parts =
            reallocarray(transfer->parts, transfer->parts_left + 1, sizeof *parts);
        if (!parts)
            return error_no_memory();
        const struct server *server = unsorted->server;
        size_t first = done, kept = 0;
        for (size_t i = 0; i < left; i++)
            *(unsorted[i].server == server ? &transfer->places[done++] : &unsorted[kept++]) =
                unsorted[i];
        left = kept;
        transfer->parts = parts;
        parts[transfer->parts_left++] =
            (struct transfer_part){transfer, &transfer->places[first], done - first, {NULL}};
    }
    return NULL;
}

/* With the lock held. */
static gpupool_error *enqueue(gpupool_transfer *transfer)
{
    const size_t count = transfer->parts_left;
    for (size_t i = 0; i < count; i++) {
        struct server *server = transfer->parts[i].places->server;
        TRY(background_start(&server->courier, carry, server));
    }
    for (size_t i = 0; i < count; i++)
        STAILQ_INSERT_TAIL(&transfer->parts[i].places->server->parts, &transfer->parts[i],
                           in_server);
    return NULL;
}

static gpupool_error *submit(gpupool_client *client, enum direction direction,
                             const gpupool_piece *pieces, size_t count, gpupool_transfer **out)
{
    gpupool_transfer *transfer = malloc(sizeof *transfer);
    if (!transfer)
        return error_no_memory();
    *transfer =
        (gpupool_transfer){.direction = direction,
                           .places = reallocarray(NULL, max_u64(count, 1), sizeof(struct place)),
                           .descriptor = -1};
    pthread_mutex_init(&transfer->lock, NULL);
    pthread_cond_init(&transfer->has_ended, NULL);

    struct place *unsorted = reallocarray(NULL, max_u64(count, 1), sizeof *unsorted);
    gpupool_error *error = unsorted && transfer->places
                               ? locate_all(client, direction, pieces, count, unsorted, &count)
                               : error_no_memory();
    if (!error)
        error = make_parts(transfer, unsorted, count);
    free(unsorted);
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

gpupool_error *gpupool_write_async(gpupool_client *client, const gpupool_piece *pieces,
                                   size_t count, gpupool_transfer **out)
{
    ENTER(client, (pieces || count == 0) && out);
    return submit(client, TO_DEVICE, pieces, count, out);
}

gpupool_error *gpupool_read_async(gpupool_client *client, const gpupool_piece *pieces, size_t count,
                                  gpupool_transfer **out)
{
    ENTER(client, (pieces || count == 0) && out);
    return submit(client, TO_HOST, pieces, count, out);
}

int gpupool_transfer_wait(gpupool_transfer *transfer, uint64_t timeout_ms)
{
    /* In a forked child nothing would end it, and finishing it fails at once. */
    if (!transfer || rpc_is_forked())
        return 1;
    uint64_t deadline = monotonic_ns() + from_milliseconds(timeout_ms);
    struct timespec time = {(time_t)(deadline / SECOND), (long)(deadline % SECOND)};
    pthread_mutex_lock(&transfer->lock);
    while (transfer->parts_left && timeout_ms &&
           pthread_cond_clockwait(&transfer->has_ended, &transfer->lock, CLOCK_MONOTONIC, &time) ==
               0)
        continue;
    bool has_ended = transfer->parts_left == 0;
    pthread_mutex_unlock(&transfer->lock);
    return has_ended;
}

gpupool_error *gpupool_transfer_descriptor(gpupool_transfer *transfer, int *out)
{
    ENTER(transfer, out);
    pthread_mutex_lock(&transfer->lock);
    if (transfer->descriptor < 0)
        transfer->descriptor = eventfd(transfer->parts_left == 0, EFD_CLOEXEC | EFD_NONBLOCK);
    gpupool_error *error =
        transfer->descriptor < 0
            ? error_new(STATUS_LIMIT_EXCEEDED, "cannot make a descriptor: %s", strerror(errno))
            : NULL;
    if (!error)
        *out = transfer->descriptor;
    pthread_mutex_unlock(&transfer->lock);
    return error;
}

void gpupool_transfer_cancel(gpupool_transfer *transfer)
{
    if (transfer)
        transfer->is_cancelled = true;
}

gpupool_error *gpupool_transfer_finish(gpupool_transfer *transfer)
{
    if (!transfer)
        return NULL;
    TRY(rpc_enter());
    gpupool_transfer_wait(transfer, GPUPOOL_UNLIMITED);
    gpupool_error *error = transfer->error;
    transfer_free(transfer);
    return error;
}
