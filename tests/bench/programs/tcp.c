/* The raw TCP baseline. With no argument it serves one connection on loopback and prints its port;
 * with a port it is the worker that connects to it. A small operation is one send and one receive
 * at each end, and no byte is copied outside the kernel. */
#include "tests/bench/programs/contender.h"
#include "tests/bench/programs/sockets.h"

struct request {
    uint64_t kind, size;
    uint8_t padding[REQUEST_BYTES - 16];
};
enum { ECHO, PREPARE, POLL, WRITE, READ };

static int peer;
static uint8_t reply[REPLY_BYTES];

/* Whatever follows a request can only be the bytes of a write, so they go straight to their place.
 * False at the stream's end. */
static bool receive_request(struct request *request)
{
    struct iovec parts[] = {{request, sizeof *request}, {host.bytes, host.size}};
    size_t got = receive_some(peer, parts, COUNT_OF(parts));
    size_t of_request = min_u64(got, sizeof *request), of_bytes = got - of_request;
    if (!got || !receive_all(peer, (char *)request + of_request, sizeof *request - of_request))
        return false;
    return request->kind != WRITE ||
           receive_all(peer, host.bytes + of_bytes, request->size - of_bytes);
}

static void serve(void)
{
    for (struct request request; receive_request(&request);) {
        if (request.kind == PREPARE)
            host_prepare(request.size);
        if (request.kind == POLL)
            never_block(peer);
        if (request.kind == READ)
            MUST(send_all(peer, host.bytes, request.size));
        else
            MUST(send_all(peer, reply, sizeof reply));
    }
}

static void ask(uint64_t kind)
{
    struct request request = {.kind = kind, .size = host.size};
    struct iovec parts[] = {{&request, sizeof request}, {host.bytes, host.size}};
    MUST(kind == WRITE ? send_parts(peer, parts, COUNT_OF(parts))
                       : send_all(peer, &request, sizeof request));
    MUST(kind == READ ? receive_all(peer, host.bytes, host.size)
                      : receive_all(peer, reply, sizeof reply));
}

static void prepare(void)
{
    ask(PREPARE);
}

/* From now on, both ends spin instead of sleeping. */
static void start_polling(uint64_t unused)
{
    (void)unused;
    ask(POLL);
    never_block(peer);
}

static void echo(void)
{
    ask(ECHO);
}

static void write_all(void)
{
    ask(WRITE);
}

static void read_all(void)
{
    ask(READ);
}

int main(int count, char **words)
{
    if (count == 1) {
        peer = accept_from(listen_and_tell());
        serve();
        return 0;
    }
    peer = connect_to(words[1]);
    struct verb more[] = {{"poll", start_polling}, {0}};
    contender_serve((struct contender){prepare, echo, write_all, read_all}, more);
}
