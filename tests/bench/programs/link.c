/* A long link to a port on loopback: bench_link PORT ONE_WAY_MS BYTES_A_SECOND. It prints its own
 * port. All connections share its rate, each way, and it holds as many bytes as are in flight.
 *
 * Each end's TCP sees only the relay, so this shows a protocol's own windows and round trips, and
 * not those of TCP. */
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/bench/programs/loops.h"
#include "tests/bench/programs/sockets.h"

/* A sender may be QUEUE_NS ahead of the link, so that a late wake-up leaves no gap on it. */
enum { PACKET_BYTES = 256 << 10, QUEUE_NS = 10 * MILLISECOND };

struct packet {
    uint64_t due_ns;
    size_t size; /* 0 ends the stream. */
    uint8_t bytes[PACKET_BYTES];
};

/* One way of one connection. */
struct flow {
    int from, to;
    _Atomic uint64_t *busy_until_ns; /* That way of the link. */
    int in_flight[2];                /* A pipe of pointers to packets. */
};

static uint64_t delay_ns, bytes_a_second;

/* When the last of these bytes will have entered the link. */
static uint64_t occupy(_Atomic uint64_t *busy_until_ns, size_t size)
{
    uint64_t before = *busy_until_ns, after;
    do
        after = max_u64(before, monotonic_ns()) + size * SECOND / bytes_a_second;
    while (!atomic_compare_exchange_weak(busy_until_ns, &before, after));
    return after;
}

static void *take_in(void *argument)
{
    struct flow *flow = argument;
    for (size_t size = 1; size;) {
        struct packet *packet = malloc(sizeof *packet);
        MUST(packet);
        size = receive_some(flow->from, &(struct iovec){packet->bytes, PACKET_BYTES}, 1);
        uint64_t entered_ns = occupy(flow->busy_until_ns, size);
        packet->size = size;
        packet->due_ns = entered_ns + delay_ns;
        MUST(write(flow->in_flight[1], &packet, sizeof packet) == sizeof packet);
        sleep_until(entered_ns - QUEUE_NS);
    }
    return NULL;
}

/* Packets for an end that has gone are dropped. */
static void *deliver(void *argument)
{
    struct flow *flow = argument;
    for (size_t size = 1; size;) {
        struct packet *packet;
        MUST(read(flow->in_flight[0], &packet, sizeof packet) == sizeof packet);
        sleep_until(packet->due_ns);
        size = packet->size;
        (void)send_all(flow->to, packet->bytes, size);
        free(packet);
    }
    shutdown(flow->to, SHUT_WR);
    return NULL;
}

/* A benchmark makes few connections, so a flow lasts as long as the process. */
static void start_flow(int from, int to, _Atomic uint64_t *busy_until_ns)
{
    pthread_t thread;
    struct flow *flow = must_allocate(sizeof *flow);
    *flow = (struct flow){.from = from, .to = to, .busy_until_ns = busy_until_ns};
    MUST(pipe(flow->in_flight) == 0);
    MUST(pthread_create(&thread, NULL, take_in, flow) == 0);
    MUST(pthread_create(&thread, NULL, deliver, flow) == 0);
}

int main(int count, char **words)
{
    static _Atomic uint64_t outward_ns, homeward_ns;
    MUST(count == 4);
    delay_ns = strtoull(words[2], NULL, 10) * MILLISECOND;
    bytes_a_second = strtoull(words[3], NULL, 10);
    /* Packets reuse warm pages. */
    MUST(mallopt(M_ARENA_MAX, 1) && mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, -1));
    for (int listener = listen_and_tell();;) {
        int near = accept_from(listener), far = connect_to(words[1]);
        start_flow(near, far, &outward_ns);
        start_flow(far, near, &homeward_ns);
    }
}
