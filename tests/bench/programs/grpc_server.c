/* The bare gRPC server. It prints its loopback port and serves until stdin ends. With a certificate
 * and a key as arguments it speaks TLS. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "tests/bench/programs/bare_grpc.h"

enum { WAITING_CALLS = 8, MAX_THREADS = 4 };

/* A call has one batch in flight, and `next` runs when that ends. */
struct call {
    void (*next)(struct call *call);
    enum method method;
    grpc_call *grpc;
    grpc_metadata_array metadata;
    gpr_timespec deadline;
    grpc_byte_buffer *received, *sent;
    size_t offset;
    int was_cancelled;
};

static grpc_server *server;
static grpc_completion_queue *queue;
static void *methods[METHOD_COUNT];

static void end(struct call *call)
{
    grpc_byte_buffer_destroy(call->sent);
    grpc_byte_buffer_destroy(call->received);
    grpc_metadata_array_destroy(&call->metadata);
    grpc_call_unref(call->grpc);
    free(call);
}

/* A read has sent its headers and its messages. Any other call sends them with its status. */
static void finish(struct call *call)
{
    static const uint8_t reply[REPLY_BYTES];
    call->sent = message_over(reply, sizeof reply);
    call->next = end;
    grpc_op ops[] = {
        {.op = GRPC_OP_SEND_STATUS_FROM_SERVER},
        {.op = GRPC_OP_RECV_CLOSE_ON_SERVER, .data.recv_close_on_server = {&call->was_cancelled}},
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        op_send(call->sent),
    };
    start_batch(call->grpc, ops, call->method == READ ? 2 : COUNT_OF(ops), call);
}

static void receive_next(struct call *call)
{
    if (call->received)
        call->offset +=
            message_drain(call->received, host.bytes + call->offset, host.size - call->offset);
    call->received = NULL;
    call->next = receive_next;
    if (call->offset == host.size)
        finish(call);
    else
        start_batch(call->grpc, (grpc_op[]){op_receive(&call->received)}, 1, call);
}

static void send_next(struct call *call)
{
    grpc_byte_buffer_destroy(call->sent);
    if (call->offset == host.size) {
        finish(call);
        return;
    }
    size_t size = min_u64(MESSAGE_BYTES, host.size - call->offset);
    call->sent = message_over(host.bytes + call->offset, size);
    call->offset += size;
    call->next = send_next;
    grpc_op ops[] = {op_send(call->sent), {.op = GRPC_OP_SEND_INITIAL_METADATA}};
    start_batch(call->grpc, ops, call->offset == size ? 2 : 1, call);
}

static void prepare(struct call *call)
{
    uint64_t size = 0;
    message_drain(call->received, &size, sizeof size);
    call->received = NULL;
    host_prepare(size);
    finish(call);
}

static void *discard_aside(void *call)
{
    MUST(madvise(host.bytes, host.size, MADV_DONTNEED) == 0);
    finish(call);
    return NULL;
}

/* On a thread of its own, where it holds up no other call. */
static void discard(struct call *call)
{
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, discard_aside, call) == 0 && pthread_detach(thread) == 0);
}

static void await_call(enum method method);

static void begin(struct call *call)
{
    static void (*const handlers[])(struct call *) = {
        [CALL] = finish,        [PREPARE] = prepare, [DISCARD] = discard,
        [WRITE] = receive_next, [READ] = send_next,
    };
    enum method method = call->method;
    handlers[method](call);
    await_call(method);
}

static void await_call(enum method method)
{
    struct call *call = must_allocate(sizeof *call);
    *call = (struct call){.next = begin, .method = method};
    MUST(grpc_server_request_registered_call(server, methods[method], &call->grpc, &call->deadline,
                                             &call->metadata, &call->received, queue, queue,
                                             call) == GRPC_CALL_OK);
}

static void *poll_queue(void *unused)
{
    for (;;) {
        grpc_event event =
            grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        MUST(event.type == GRPC_OP_COMPLETE && event.success);
        struct call *call = event.tag;
        call->next(call);
    }
    return unused;
}

static grpc_server_credentials *tls_credentials(const char *certificate, const char *key)
{
    char *key_text = read_file(key, NULL), *chain = read_file(certificate, NULL);
    grpc_server_credentials *credentials = grpc_ssl_server_credentials_create(
        NULL, &(grpc_ssl_pem_key_cert_pair){key_text, chain}, 1, 0, NULL);
    free(key_text);
    free(chain);
    return credentials;
}

/* Half of the cores, since the client is on this machine too. */
static void start_threads(void)
{
    cpu_set_t cores;
    pthread_t thread;
    MUST(sched_getaffinity(0, sizeof cores, &cores) == 0);
    for (uint64_t i = min_u64(max_u64((uint64_t)CPU_COUNT(&cores) / 2, 1), MAX_THREADS); i; i--)
        MUST(pthread_create(&thread, NULL, poll_queue, NULL) == 0);
}

int main(int count, char **words)
{
    grpc_init();
    server = grpc_server_create(bare_settings(), NULL);
    queue = grpc_completion_queue_create_for_next(NULL);
    grpc_server_register_completion_queue(server, queue, NULL);
    for (enum method method = 0; method < METHOD_COUNT; method++)
        methods[method] = grpc_server_register_method(server, method_names[method], NULL,
                                                      GRPC_SRM_PAYLOAD_READ_INITIAL_BYTE_BUFFER, 0);
    int port = grpc_server_add_http2_port(server, "127.0.0.1:0",
                                          count == 3 ? tls_credentials(words[1], words[2])
                                                     : grpc_insecure_server_credentials_create());
    MUST(port != 0);
    grpc_server_start(server);
    for (unsigned i = 0; i < METHOD_COUNT * WAITING_CALLS; i++)
        await_call(i % METHOD_COUNT);
    start_threads();
    MUST(printf("%d\n", port) > 0 && fflush(stdout) == 0);
    worker_serve((struct verb[]){{0}});
    _Exit(0);
}
