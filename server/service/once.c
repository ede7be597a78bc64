#include "server/service/once.h"

#include <stdlib.h>

#include "common/units.h"
#include "server/device/clock.h"
#include "server/digest.h"
#include "server/service/check.h"

struct waiter {
    struct rpc_call *call;
    const void *arguments;
    once_recall *recall;
    struct waiter *next;
};

static gpupool_error *take_fingerprint(const ProtobufCMessage *arguments,
                                       uint8_t out[FINGERPRINT_BYTES])
{
    const char *name = arguments->descriptor->name;
    size_t name_bytes = strlen(name) + 1;
    uint8_t *bytes = malloc(name_bytes + protobuf_c_message_get_packed_size(arguments));
    if (!bytes)
        return error_no_memory();
    memcpy(bytes, name, name_bytes);
    sha256(bytes, name_bytes + protobuf_c_message_pack(arguments, bytes + name_bytes), out);
    free(bytes);
    return NULL;
}

static void repeat_answer(const struct waiter *repeat, const struct request *request)
{
    if (repeat->recall && !request->error) {
        struct reply reply = {0};
        repeat->recall(repeat->call, repeat->arguments, request->reply, &reply);
        reply_send(repeat->call, NULL, &reply);
        return;
    }
    rpc_call_finish(repeat->call, request->error ? error_copy(request->error) : NULL,
                    rpc_buffer_copy(request->reply, request->reply_bytes));
}

static gpupool_error *join(struct waiter repeat, struct request *request)
{
    if (request->finished) {
        repeat_answer(&repeat, request);
        return NULL;
    }
    repeat.next = request->waiters;
    struct waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return error_no_memory();
    *waiter = repeat;
    request->waiters = waiter;
    return NULL;
}

bool once_begin(struct rpc_call *call, const char *request_id, const void *arguments,
                once_recall *recall, struct request **out)
{
    struct service *service = rpc_call_context(call);
    uint8_t fingerprint[FINGERPRINT_BYTES];
    bool is_new = false;
    *out = NULL;
    if (rpc_call_count_request(call, &caller_of(call).tenant->kept_request_bytes) >
        MAX_KEPT_REQUEST_BYTES) {
        rpc_call_reply(call,
                       error_new(STATUS_LIMIT_EXCEEDED,
                                 "the requests in progress take over %s, the limit for a tenant",
                                 format_size(MAX_KEPT_REQUEST_BYTES).text),
                       NULL);
        return false;
    }
    if (!*request_id)
        return true;

    gpupool_error *error = check_text("the request_id", request_id, MAX_REQUEST_ID_BYTES);
    if (!error)
        error = take_fingerprint(arguments, fingerprint);
    if (!error) {
        uv_mutex_lock(&service->requests_lock);
        error = requests_claim(&caller_of(call).tenant->requests, request_id, fingerprint,
                               lease_clock_now(), out, &is_new);
        if (!error && !is_new)
            error = join((struct waiter){call, arguments, recall, NULL}, *out);
        uv_mutex_unlock(&service->requests_lock);
    }
    if (error)
        rpc_call_reply(call, error, NULL);
    return is_new;
}

void once_finish(struct rpc_call *call, struct request *request, gpupool_error *error,
                 struct reply *reply, struct iovec memo)
{
    if (!request) {
        reply_send(call, error, reply);
        return;
    }
    if (!error && reply->has_failed)
        error = error_no_memory();
    struct rpc_buffer answer = rpc_buffer_copy(reply->bytes, error ? 0 : reply->size);
    gpupool_error *answer_error = error ? error_copy(error) : NULL;
    if (!error && !memo.iov_base)
        memo = (struct iovec){reply->bytes, reply->size};
    else
        free(reply->bytes);
    if (error) {
        free(memo.iov_base);
        memo = (struct iovec){0};
    }

    struct service *service = rpc_call_context(call);
    uv_mutex_lock(&service->requests_lock);
    requests_finish(&caller_of(call).tenant->requests, request, error, memo.iov_base, memo.iov_len,
                    lease_clock_now());
    for (struct waiter *waiter; (waiter = request->waiters); free(waiter)) {
        request->waiters = waiter->next;
        repeat_answer(waiter, request);
    }
    uv_mutex_unlock(&service->requests_lock);
    rpc_call_finish(call, answer_error, answer);
}
