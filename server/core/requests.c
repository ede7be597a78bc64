#include "server/core/requests.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"

static int compare_ids(const struct request *a, const struct request *b)
{
    return strcmp(a->id, b->id);
}

TREE_DEFINE(requests_by_id, request, by_id, compare_ids)

void requests_destroy(struct requests *requests)
{
    requests_forget(requests, UINT64_MAX);
}

static size_t answer_bytes(const struct request *request)
{
    return request->error ? strlen(request->error->message) : request->reply_bytes;
}

void requests_forget(struct requests *requests, uint64_t now)
{
    for (struct request *oldest; (oldest = STAILQ_FIRST(&requests->finished));) {
        if (subtract_floor(now, oldest->finished_at) < REQUEST_MEMORY &&
            requests->count < MAX_REQUESTS && requests->answer_bytes < MAX_REQUEST_ANSWER_BYTES)
            return;
        STAILQ_REMOVE_HEAD(&requests->finished, by_age);
        RB_REMOVE(requests_by_id, &requests->by_id, oldest);
        requests->count--;
        requests->answer_bytes -= answer_bytes(oldest);
        error_free(oldest->error);
        free(oldest->reply);
        free(oldest);
    }
}

gpupool_error *requests_claim(struct requests *requests, const char *id,
                              const uint8_t fingerprint[FINGERPRINT_BYTES], uint64_t now,
                              struct request **out, bool *out_is_new)
{
    requests_forget(requests, now);
    struct request *request = calloc(1, sizeof *request);
    if (!request)
        return error_no_memory();
    text_copy(request->id, sizeof request->id, id);
    memcpy(request->fingerprint, fingerprint, FINGERPRINT_BYTES);

    struct request *earlier = RB_INSERT(requests_by_id, &requests->by_id, request);
    if (earlier) {
        free(request);
        if (memcmp(earlier->fingerprint, fingerprint, FINGERPRINT_BYTES) != 0)
            return error_new(STATUS_INVALID_ARGUMENT,
                             "the request_id \"%s\" was used for a call with other arguments", id);
    }
    requests->count += !earlier;
    *out = earlier ? earlier : request;
    *out_is_new = !earlier;
    return NULL;
}

void requests_finish(struct requests *requests, struct request *request, gpupool_error *error,
                     void *reply, size_t reply_bytes, uint64_t now)
{
    request->finished = true;
    request->finished_at = now;
    request->error = error;
    request->reply = reply;
    request->reply_bytes = reply_bytes;
    requests->answer_bytes += answer_bytes(request);
    if (STAILQ_EMPTY(&requests->finished))
        STAILQ_INIT(&requests->finished);
    STAILQ_INSERT_TAIL(&requests->finished, request, by_age);
}
