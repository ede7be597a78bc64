/* MemoryService: Read. The next messages are gathered while one is sent. */
#include <stdlib.h>

#include "server/service/leg.h"

struct message {
    struct leg leg;
    struct download *download;
    char *bytes;
    size_t size_bytes;
    bool is_gathered;
};

struct download {
    struct rpc_call *call;
    _Atomic uint64_t counted_on;

    uv_mutex_t lock;
    struct route rest;
    struct message messages[LEGS_AT_ONCE]; /* A ring. */
    uint64_t begun_count, gathered_count, sent_count;
    bool is_sending;
    gpupool_error *error;
};

static void advance(struct download *download);

static void on_gathered(struct leg *leg, gpupool_error *error)
{
    struct message *message = CONTAINER_OF(leg, struct message, leg);
    struct download *download = message->download;
    uv_mutex_lock(&download->lock);
    download->error = error_first(download->error, error);
    download->gathered_count++;
    message->is_gathered = true;
    advance(download);
}

static void on_sent(void *state, bool is_sent)
{
    struct download *download = state;
    uv_mutex_lock(&download->lock);
    download->is_sending = false;
    if (!is_sent && !download->error)
        download->error = error_new(STATUS_CANCELLED, "the reader has gone");
    advance(download);
}

static gpupool_error *begin_message(struct download *download)
{
    size_t size_bytes = min_u64(download->rest.left_bytes, PIECE_BYTES);
    char *bytes = malloc(size_bytes);
    if (!bytes)
        return error_no_memory();
    struct message *message = &download->messages[download->begun_count++ % LEGS_AT_ONCE];
    *message = (struct message){
        .leg = {.call = download->call,
                .route = download->rest,
                .target = bytes,
                .counted_on = &download->counted_on,
                .on_end = on_gathered},
        .download = download,
        .bytes = bytes,
        .size_bytes = size_bytes,
    };
    message->leg.route.left_bytes = size_bytes;
    while (size_bytes)
        size_bytes -= route_step(&download->rest, size_bytes).size_bytes;
    leg_start(&message->leg);
    return NULL;
}

/* Empty unless the oldest message can go now. */
static struct rpc_buffer take_oldest(struct download *download)
{
    struct message *message = &download->messages[download->sent_count % LEGS_AT_ONCE];
    if (download->error || download->is_sending || !message->is_gathered)
        return (struct rpc_buffer){0};
    struct rpc_buffer buffer =
        rpc_buffer_bulk(NULL, READ_DATA_FIELD, message->bytes, message->size_bytes);
    *message = (struct message){0};
    download->sent_count++;
    return buffer;
}

static void finish(struct download *download, struct rpc_buffer last)
{
    rpc_call_finish(download->call, download->error, last);
    for (size_t i = 0; i < LEGS_AT_ONCE; i++)
        free(download->messages[i].bytes);
    free(download->rest.ranges);
    uv_mutex_destroy(&download->lock);
    free(download);
}

/* Does what has become possible, and drops the lock. */
static void advance(struct download *download)
{
    struct rpc_buffer next = take_oldest(download);
    while (!download->error && download->rest.left_bytes &&
           download->begun_count - download->sent_count < LEGS_AT_ONCE)
        download->error = begin_message(download);

    uint64_t done_count = download->error ? download->gathered_count : download->sent_count;
    bool is_over = done_count == download->begun_count && !download->is_sending;
    if (next.bytes && !is_over) {
        download->is_sending = true;
        rpc_call_send(download->call, next, on_sent, download);
    }
    uv_mutex_unlock(&download->lock);
    if (is_over)
        finish(download, next);
}

void handle_read(struct rpc_call *call, const void *message)
{
    const PbReadRequest *request = message;
    struct download *download = calloc(1, sizeof *download);
    if (!download) {
        rpc_call_reply(call, error_no_memory(), NULL);
        return;
    }
    download->call = call;
    download->error =
        route_decode(call, request->ranges, request->n_ranges, false, &download->rest);
    rpc_call_drop_request(call);
    uv_mutex_init(&download->lock);
    uv_mutex_lock(&download->lock);
    advance(download);
}
