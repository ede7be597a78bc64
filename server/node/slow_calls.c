#include "server/node/slow_calls.h"

#include <stdlib.h>
#include <string.h>

#include "common/units.h"

/* So many cost about as much as the call that carries them. */
enum { SMALL_BATCH_ITEMS = 32 };

#define LONGEST_PAUSE (20 * MILLISECOND)

struct slow_call {
    struct task task;
    struct caller caller;
    struct device *device;
    slow_call_server *serve;
    _Alignas(max_align_t) char arguments[];
};

/* The thread paces itself on purpose: if it kept anyone from the lock, it pauses for as long as it
 * worked. Otherwise each of a transport's threads would answer only one call for each slow one. */
static void run(struct task *task)
{
    struct slow_call *call = CONTAINER_OF(task, struct slow_call, task);
    struct device *device = call->device;
    uint64_t contentions = device->contentions, began_at = monotonic_ns();
    SUBTRACT(call->caller.tenant->queued_request_bytes, call->caller.request_bytes);
    call->serve(&call->caller, call->arguments);
    free(call);
    if (device->contentions != contentions) {
        uint64_t pause = min_u64(monotonic_ns() - began_at, LONGEST_PAUSE);
        nanosleep(&(struct timespec){.tv_nsec = (long)pause}, NULL);
    }
}

static gpupool_error *charge_request(const struct caller *caller)
{
    if (tenant_charge(&caller->tenant->queued_request_bytes, caller->request_bytes,
                      MAX_QUEUED_REQUEST_BYTES))
        return NULL;
    return error_new(STATUS_LIMIT_EXCEEDED,
                     "the lists and batches that wait take over %s, the limit for a tenant",
                     format_size(MAX_QUEUED_REQUEST_BYTES).text);
}

void slow_call_submit(const struct caller *caller, struct device *device, slow_call_server *serve,
                      const void *arguments, size_t argument_bytes)
{
    struct slow_call *call = malloc(sizeof *call + argument_bytes);
    if (!call) {
        caller_finish(caller, error_no_memory(), NULL);
        return;
    }
    gpupool_error *error = charge_request(caller);
    if (error) {
        free(call);
        caller_finish(caller, error, NULL);
        return;
    }
    *call = (struct slow_call){.task = {.in_queue.tenant = caller->tenant, .run = run},
                               .caller = *caller,
                               .device = device,
                               .serve = serve};
    memcpy(call->arguments, arguments, argument_bytes);
    workers_submit(&device->slow_call_worker, &call->task);
}

void slow_call_submit_if_large(const struct caller *caller, struct device *device,
                               size_t item_count, slow_call_server *serve, const void *arguments,
                               size_t argument_bytes)
{
    if (item_count <= SMALL_BATCH_ITEMS)
        serve(caller, arguments);
    else
        slow_call_submit(caller, device, serve, arguments, argument_bytes);
}
