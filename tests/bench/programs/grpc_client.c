/* The bare gRPC client: grpc_client ADDRESS [--ca FILE] [--method NAME --requests FILE].
 *
 * With a method it calls any server, so that gpupoold and etcd renew leases for the same client.
 * The file holds its requests, each after its size as a uint32_t. */
#include <getopt.h>
#include <stdlib.h>

#include "tests/bench/programs/bare_grpc.h"
#include "tests/bench/programs/contender.h"

/* A pipeline sends its requests in bursts, and has at most a window of them unanswered. */
enum { BURST = 64, WINDOW = 2048 };

static grpc_channel *channel;
static grpc_completion_queue *queue;
static void *methods[METHOD_COUNT];

static struct {
    const char *bytes;
    size_t size, offset;
} requests;

static uint8_t reply[64 * KIB];
static size_t reply_size;

struct call {
    grpc_call *grpc;
    grpc_metadata_array headers, trailers;
    grpc_status_code status;
    grpc_slice details;
};

static gpr_timespec in_seconds(int64_t seconds)
{
    return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_seconds(seconds, GPR_TIMESPAN));
}

static struct call call_new(enum method method)
{
    return (struct call){
        .grpc = grpc_channel_create_registered_call(channel, NULL, GRPC_PROPAGATE_DEFAULTS, queue,
                                                    methods[method], in_seconds(300), NULL)};
}

static grpc_op op_headers(struct call *call)
{
    return (grpc_op){.op = GRPC_OP_RECV_INITIAL_METADATA,
                     .data.recv_initial_metadata = {&call->headers}};
}

static grpc_op op_status(struct call *call)
{
    return (grpc_op){
        .op = GRPC_OP_RECV_STATUS_ON_CLIENT,
        .data.recv_status_on_client = {&call->trailers, &call->status, &call->details}};
}

static const grpc_op op_open = {.op = GRPC_OP_SEND_INITIAL_METADATA};
static const grpc_op op_close = {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT};

static void *next_tag(void)
{
    grpc_event event = grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    MUST(event.type == GRPC_OP_COMPLETE && event.success);
    return event.tag;
}

static void run_batch(struct call *call, const grpc_op *ops, size_t count)
{
    start_batch(call->grpc, ops, count, call);
    MUST(next_tag() == call);
}

#define RUN(call, ...) \
    run_batch(call, (grpc_op[]){__VA_ARGS__}, COUNT_OF(((grpc_op[]){__VA_ARGS__})))

static void end(struct call *call)
{
    if (call->status != GRPC_STATUS_OK)
        fail("status %d: %s", call->status, grpc_slice_to_c_string(call->details));
    grpc_slice_unref(call->details);
    grpc_metadata_array_destroy(&call->headers);
    grpc_metadata_array_destroy(&call->trailers);
    grpc_call_unref(call->grpc);
}

static void unary(enum method method, grpc_byte_buffer *request)
{
    struct call call = call_new(method);
    grpc_byte_buffer *received = NULL;
    RUN(&call, op_open, op_send(request), op_close, op_headers(&call), op_receive(&received),
        op_status(&call));
    end(&call);
    grpc_byte_buffer_destroy(request);
    reply_size = message_drain(received, reply, sizeof reply);
}

/* The file's, round and round. */
static grpc_byte_buffer *next_request(void)
{
    static const uint8_t plain[REQUEST_BYTES];
    uint32_t size;
    if (!requests.bytes)
        return message_over(plain, sizeof plain);
    const char *at = requests.bytes + requests.offset;
    memcpy(&size, at, sizeof size);
    requests.offset = (requests.offset + sizeof size + size) % requests.size;
    return message_over(at + sizeof size, size);
}

static void call_once(void)
{
    unary(CALL, next_request());
}

static void call_twice(void)
{
    call_once();
    call_once();
}

static void write_all(void)
{
    struct call call = call_new(WRITE);
    grpc_byte_buffer *received = NULL;
    RUN(&call, op_open);
    for (size_t at = 0; at < host.size; at += MESSAGE_BYTES) {
        grpc_byte_buffer *piece =
            message_over(host.bytes + at, min_u64(MESSAGE_BYTES, host.size - at));
        RUN(&call, op_send(piece));
        grpc_byte_buffer_destroy(piece);
    }
    RUN(&call, op_close, op_headers(&call), op_receive(&received), op_status(&call));
    end(&call);
    grpc_byte_buffer_destroy(received);
}

static void read_all(void)
{
    struct call call = call_new(READ);
    grpc_byte_buffer *request = next_request(), *piece = NULL;
    RUN(&call, op_open, op_send(request), op_close, op_headers(&call));
    grpc_byte_buffer_destroy(request);
    for (size_t at = 0; at < host.size; at += message_drain(piece, host.bytes + at, host.size - at))
        RUN(&call, op_receive(&piece));
    RUN(&call, op_status(&call));
    end(&call);
}

static void cycle(void)
{
    write_all();
    read_all();
    unary(DISCARD, next_request());
    call_once();
}

/* The server sends all that it has, so this side cannot be resized. */
static void prepare(void)
{
    uint64_t size = host.size;
    unary(PREPARE, message_over(&size, sizeof size));
}

static grpc_byte_buffer *start_send(struct call *call, bool flushes, void *tag)
{
    grpc_op op = op_send(next_request());
    op.flags = flushes ? 0 : GRPC_WRITE_BUFFER_HINT;
    start_batch(call->grpc, &op, 1, tag);
    return op.data.send_message.send_message;
}

/* On one stream, where each request gets one reply. It answers with the time for all. */
static void pipeline(uint64_t count)
{
    uint64_t began = monotonic_ns();
    struct call call = call_new(CALL);
    grpc_byte_buffer *sending = NULL, *received = NULL;
    RUN(&call, op_open);
    start_batch(call.grpc, (grpc_op[]){op_receive(&received), op_headers(&call)}, 2, &received);
    for (uint64_t sent = 0, answered = 0; answered < count || sending;) {
        if (!sending && sent < count && sent < answered + WINDOW) {
            sent++;
            sending = start_send(&call, sent % BURST == 0 || sent == count, &sending);
        }
        if (next_tag() == &sending) {
            grpc_byte_buffer_destroy(sending);
            sending = NULL;
            continue;
        }
        reply_size = message_drain(received, reply, sizeof reply);
        if (++answered < count)
            start_batch(call.grpc, (grpc_op[]){op_receive(&received)}, 1, &received);
    }
    RUN(&call, op_close, op_status(&call));
    end(&call);
    answer(monotonic_ns() - began);
}

/* So that the script can see that the calls did their work. */
static void last_reply(uint64_t unused)
{
    (void)unused;
    for (size_t i = 0; i < reply_size; i++)
        answer(reply[i]);
}

TIMED(cycle)
PACED(call_twice)

static void open_channel(const char *address, const char *authority, const char *own_method)
{
    grpc_init();
    grpc_channel_credentials *credentials =
        authority ? grpc_ssl_credentials_create(authority, NULL, NULL, NULL)
                  : grpc_insecure_credentials_create();
    channel = grpc_channel_create(address, credentials, bare_settings());
    queue = grpc_completion_queue_create_for_next(NULL);
    for (enum method method = 0; method < METHOD_COUNT; method++)
        methods[method] = grpc_channel_register_call(
            channel, method == CALL && own_method ? own_method : method_names[method], NULL, NULL);
}

int main(int count, char **words)
{
    static const struct option options[] = {
        {"ca", required_argument, NULL, 'c'},
        {"method", required_argument, NULL, 'm'},
        {"requests", required_argument, NULL, 'r'},
        {0},
    };
    static const char *authority, *method;
    for (int letter; (letter = getopt_long(count, words, "", options, NULL)) != -1;) {
        MUST(letter != '?');
        if (letter == 'c')
            authority = read_file(optarg, NULL);
        else if (letter == 'm')
            method = optarg;
        else
            requests.bytes = read_file(optarg, &requests.size);
    }
    MUST(optind == count - 1);
    open_channel(words[optind], authority, method);
    struct verb more[] = {
        {"cycle", time_cycle},
        {"churn", pace_call_twice},
        {"pipeline", pipeline},
        {"last_reply", last_reply},
        {0},
    };
    contender_serve((struct contender){prepare, call_once, write_all, read_all}, more);
    _Exit(0);
}
