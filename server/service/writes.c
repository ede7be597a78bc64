/* MemoryService: Write. Messages take effect in their order, so two are written at once only if
 * they touch different bytes. */
#include <stdlib.h>

#include "server/service/leg.h"

struct message {
    struct leg leg;
    struct upload *upload;
    struct rpc_buffer buffer;
    enum { IS_FREE, IS_WAITING, IS_RUNNING } state;
};

struct upload {
    struct rpc_call *call;
    _Atomic uint64_t counted_on;

    uv_mutex_t lock;
    struct message messages[LEGS_AT_ONCE];
    bool is_receiving, has_all_messages, is_answered;
    uint64_t written_bytes;
    gpupool_error *error;
};

static void on_message(void *state, struct rpc_buffer buffer);

static struct message *find_message(struct upload *upload, unsigned state)
{
    for (size_t i = 0; i < LEGS_AT_ONCE; i++)
        if (upload->messages[i].state == state)
            return &upload->messages[i];
    return NULL;
}

static void clear_message(struct message *message)
{
    rpc_buffer_clear(&message->buffer);
    free(message->leg.route.ranges);
    *message = (struct message){0};
}

/* Does what has become possible, and drops the lock. */
static void advance(struct upload *upload)
{
    struct message *waiting = find_message(upload, IS_WAITING);
    struct message *running = find_message(upload, IS_RUNNING);
    if (waiting && upload->error) {
        clear_message(waiting);
    } else if (waiting &&
               !(running && routes_may_overlap(&running->leg.route, &waiting->leg.route))) {
        (running = waiting)->state = IS_RUNNING;
        leg_start(&running->leg);
    }

    bool wants_more = !upload->error && !upload->has_all_messages;
    if (wants_more && !upload->is_receiving && find_message(upload, IS_FREE)) {
        upload->is_receiving = true;
        rpc_call_receive(upload->call, on_message, upload);
    }
    /* Not before every leg has ended: no byte may land after the answer. */
    if (!wants_more && !running && !upload->is_answered) {
        PbWriteResponse reply = pb_write_response();
        reply.written_bytes = upload->written_bytes;
        upload->is_answered = upload->has_all_messages = true;
        rpc_call_reply(upload->call, upload->error, &reply);
        upload->error = NULL;
    }

    bool is_over = upload->is_answered && !upload->is_receiving;
    uv_mutex_unlock(&upload->lock);
    if (is_over) {
        uv_mutex_destroy(&upload->lock);
        free(upload);
    }
}

static void on_written(struct leg *leg, gpupool_error *error)
{
    struct message *message = CONTAINER_OF(leg, struct message, leg);
    struct upload *upload = message->upload;
    rpc_buffer_clear(&message->buffer);
    uv_mutex_lock(&upload->lock);
    upload->error = error_first(upload->error, error);
    clear_message(message);
    advance(upload);
}

static gpupool_error *decode(struct message *message)
{
    struct leg *leg = &message->leg;
    struct parts bytes;
    PbWriteRequest *request = NULL;
    TRY(rpc_buffer_read(&message->buffer, &bytes));
    TRY(wire_unpack_bulk(bytes, PB_TYPE(write_request), WRITE_DATA_FIELD, &request, &leg->source));
    gpupool_error *error =
        route_decode(leg->call, request->ranges, request->n_ranges, true, &leg->route);
    wire_free(request);
    if (!error && leg->route.left_bytes != leg->source.left_bytes)
        error = error_new(STATUS_INVALID_ARGUMENT,
                          "a message's ranges total %" PRIu64 " bytes, but its data has %zu",
                          leg->route.left_bytes, leg->source.left_bytes);
    return error;
}

static void take_message(struct upload *upload, struct rpc_buffer buffer)
{
    struct message *message = find_message(upload, IS_FREE);
    *message = (struct message){
        .leg = {.call = upload->call, .counted_on = &upload->counted_on, .on_end = on_written},
        .upload = upload,
        .buffer = buffer,
        .state = IS_WAITING,
    };
    upload->error = decode(message);
    upload->written_bytes += message->leg.route.left_bytes;
    if (!message->leg.route.left_bytes)
        clear_message(message);
}

static void on_message(void *state, struct rpc_buffer buffer)
{
    struct upload *upload = state;
    uv_mutex_lock(&upload->lock);
    upload->is_receiving = false;
    upload->has_all_messages |= !buffer.bytes;
    if (upload->has_all_messages || upload->error)
        rpc_buffer_clear(&buffer);
    else
        take_message(upload, buffer);
    advance(upload);
}

void handle_write(struct rpc_call *call, const void *message)
{
    struct upload *upload = calloc(1, sizeof *upload);
    (void)message;
    if (!upload) {
        rpc_call_reply(call, error_no_memory(), NULL);
        return;
    }
    upload->call = call;
    uv_mutex_init(&upload->lock);
    uv_mutex_lock(&upload->lock);
    advance(upload);
}
