#include "client/src/holds.h"

#include <stdlib.h>
#include <unistd.h>

enum { RETRY_MICROSECONDS = 1000 };

static void note_free(struct attempt *attempt, const PbFreeRequest *request)
{
    size_t count = request->n_allocation_ids, needed = attempt->freed_count + count;
    if (request->lease_id != attempt->lease->id || count == 0)
        return;
    if (needed > attempt->capacity) {
        uint64_t *ids = reallocarray(attempt->freed_ids, 2 * needed, sizeof *ids);
        if (!ids) {
            attempt->is_overtaken = true; /* For all that it can tell. */
            return;
        }
        attempt->freed_ids = ids;
        attempt->capacity = 2 * needed;
    }
    memcpy(attempt->freed_ids + attempt->freed_count, request->allocation_ids,
           count * sizeof(uint64_t));
    attempt->freed_count = needed;
}

void free_begin(struct server *server, struct unanswered_free *pending)
{
    LIST_INSERT_HEAD(&server->unanswered_frees, pending, in_server);
}

void free_end(struct server *server, struct unanswered_free *pending)
{
    struct attempt *attempt;
    LIST_REMOVE(pending, in_server);
    LIST_FOREACH (attempt, &server->attempts, in_server)
        note_free(attempt, pending->request);
}

gpupool_error *free_send(struct server *server, struct unanswered_free *pending)
{
    gpupool_error *error = TIDY_CALL(server, free, pending->request, NULL);
    client_lock(server->client);
    free_end(server, pending);
    client_unlock(server->client);
    return error;
}

void attempt_begin(struct attempt *attempt)
{
    struct server *server = attempt->lease->server;
    client_lock(server->client);
    LIST_INSERT_HEAD(&server->attempts, attempt, in_server);
    client_unlock(server->client);
}

static int compare_ids(const void *a, const void *b)
{
    return compare_u64(*(const uint64_t *)a, *(const uint64_t *)b);
}

gpupool_error *attempt_check(struct attempt *attempt, PbAllocation *const *allocations,
                             size_t count)
{
    const struct unanswered_free *pending;
    LIST_FOREACH (pending, &attempt->lease->server->unanswered_frees, in_server)
        note_free(attempt, pending->request);
    if (attempt->freed_count) {
        qsort(attempt->freed_ids, attempt->freed_count, sizeof(uint64_t), compare_ids);
        for (size_t i = 0; i < count; i++)
            attempt->is_overtaken |=
                bsearch(&allocations[i]->id, attempt->freed_ids, attempt->freed_count,
                        sizeof(uint64_t), compare_ids) != NULL;
    }
    return attempt->is_overtaken
               ? error_new(STATUS_DEADLINE_EXCEEDED,
                           "this lease's earlier free of that memory has not been answered yet")
               : NULL;
}

bool attempt_end(struct attempt *attempt, gpupool_error *error)
{
    gpupool_client *client = attempt->lease->server->client;
    client_lock(client);
    LIST_REMOVE(attempt, in_server);
    client_unlock(client);
    free(attempt->freed_ids);

    uint64_t now = monotonic_ns();
    uint64_t deadline = attempt->deadline ? attempt->deadline : now + client->timeout;
    if (!error || !attempt->is_overtaken || now >= deadline)
        return false;
    error_free(error);
    *attempt = (struct attempt){.lease = attempt->lease, .deadline = deadline};
    usleep(RETRY_MICROSECONDS);
    return true;
}
