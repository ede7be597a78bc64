/* The ring, and the link over a ring or a socket. */
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/rpc/direct/link.h"
#include "tests/unit/unit.h"

/* Only a lost wake-up makes a thread wait this long. */
enum { PATIENCE_MS = 60000 };

static struct pair {
    struct link links[2]; /* By ring_side. */
    int descriptor;       /* The ring's, or -1. */
} pair;

static struct link *const client = &pair.links[RING_CLIENT];
static struct link *const daemon_end = &pair.links[RING_DAEMON];
static uint8_t buffer[2 * RING_BYTES];

static int open_sockets(__attribute__((unused)) void **state)
{
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    link_open(client, ends[0]);
    link_open(daemon_end, ends[1]);
    pair.descriptor = -1;
    return 0;
}

static int open_ring(void **state)
{
    struct ring made, attached;
    open_sockets(state);
    require((pair.descriptor = ring_create(&made, daemon_end->socket.fd)) >= 0);
    require(ring_attach(&attached, client->socket.fd, pair.descriptor));
    link_use_ring(daemon_end, made);
    link_use_ring(client, attached);
    return 0;
}

static int close_pair(__attribute__((unused)) void **state)
{
    if (client->ring.memory == daemon_end->ring.memory)
        client->ring.memory = NULL;
    for (size_t side = 0; side < COUNT_OF(pair.links); side++) {
        close(pair.links[side].socket.fd);
        link_close(&pair.links[side]);
    }
    if (pair.descriptor >= 0)
        close(pair.descriptor);
    return 0;
}

/* TSan goes by addresses, so it sees the two sides meet only if they use one mapping. */
static void share_one_mapping(void)
{
    require(munmap(client->ring.memory, sizeof(struct ring_memory)) == 0);
    client->ring.memory = daemon_end->ring.memory;
}

static void start_ring_at(uint64_t position)
{
    for (size_t side = 0; side < COUNT_OF(pair.links); side++) {
        struct ring *ring = &pair.links[side].ring;
        ring->written = ring->told_written = ring->peer_written = position;
        ring->read = ring->told_read = ring->peer_read = position;
        ring->memory->signs[side].written = position;
        ring->memory->signs[side].read = position;
    }
}

static size_t count_wake_ups(const struct link *link)
{
    uint8_t bytes[16];
    ssize_t count = recv(link->socket.fd, bytes, sizeof bytes, 0);
    return count < 0 ? 0 : (size_t)count;
}

/* ---- One thread ---- */

TEST(a_ring_takes_its_size_and_no_more_until_the_peer_reads)
{
    assert_int_equal(link_send(client, buffer, sizeof buffer, true), RING_BYTES);
    assert_false(ring_can_send(&client->ring));
    assert_int_equal(link_send(client, buffer, 1, true), 0);
    assert_true(link_flush(client));
    assert_int_equal(link_receive(daemon_end, buffer, sizeof buffer), RING_BYTES);
    assert_false(ring_can_receive(&daemon_end->ring));
    assert_int_equal(link_send(client, buffer, sizeof buffer, true), RING_BYTES);
}

TEST(only_a_side_that_sleeps_is_woken_and_just_once)
{
    for (size_t round = 0; round < 3; round++) {
        bool sleeps = round == 1;
        if (sleeps)
            ring_set_asleep(&daemon_end->ring, true);
        for (size_t i = 0; i < 2; i++) {
            assert_int_equal(link_send(client, "x", 1, true), 1);
            assert_true(link_flush(client));
        }
        assert_int_equal(count_wake_ups(daemon_end), sleeps);
    }
}

TEST(a_writer_that_sleeps_is_woken_by_room)
{
    assert_int_equal(link_send(client, buffer, RING_BYTES, true), RING_BYTES);
    assert_true(link_flush(client));
    ring_set_asleep(&client->ring, true);
    assert_int_equal(link_receive(daemon_end, buffer, RING_BYTES), RING_BYTES);
    assert_int_equal(count_wake_ups(client), 1);
    assert_true(ring_can_send(&client->ring));
}

TEST(an_impossible_sign_breaks_the_ring_for_good)
{
    const uint64_t start = 5 * RING_BYTES;
    struct ring *ring = &daemon_end->ring;
    struct ring_signs *signs = &ring->memory->signs[RING_CLIENT];
    const uint64_t impossible[] = {start + RING_BYTES + 1, start - 1, 0, UINT64_MAX};
    for (size_t i = 0; i < COUNT_OF(impossible); i++) {
        ring->is_broken = false;
        start_ring_at(start);
        signs->written = impossible[i];
        assert_int_equal(link_receive(daemon_end, buffer, sizeof buffer), 0);
        signs->written = start + 1;
        assert_int_equal(link_receive(daemon_end, buffer, sizeof buffer), 0);
        assert_true(link_has_ended(daemon_end) && ring_can_receive(ring));

        ring->is_broken = false;
        start_ring_at(start);
        signs->read = impossible[i];
        assert_int_equal(link_send(daemon_end, buffer, sizeof buffer, true), RING_BYTES);
        assert_true(link_has_ended(daemon_end) && ring_can_send(ring));
    }
}

static uint64_t count_backed_bytes(void)
{
    struct stat status;
    require(fstat(pair.descriptor, &status) == 0);
    return (uint64_t)status.st_blocks * 512;
}

TEST(a_revoked_ring_has_no_memory_and_its_zeros_are_not_taken_for_bytes)
{
    assert_int_equal(link_send(daemon_end, buffer, RING_BYTES, true), RING_BYTES);
    assert_true(link_flush(daemon_end));
    assert_true(count_backed_bytes() > RING_BYTES);
    ring_revoke(&daemon_end->ring);
    assert_true(count_backed_bytes() <= (uint64_t)getpagesize());
    assert_int_equal(link_receive(client, buffer, RING_BYTES), 0);
    assert_true(link_has_ended(client));
}

TEST(a_client_cannot_resize_a_ring_and_takes_none_of_another_size)
{
    struct ring ring;
    assert_int_equal(ftruncate(pair.descriptor, 0), -1);
    assert_int_equal(ftruncate(pair.descriptor, 2 * sizeof(struct ring_memory)), -1);
    int other = memfd_create("short", MFD_CLOEXEC);
    require(ftruncate(other, sizeof(struct ring_memory) - 1) == 0);
    assert_false(ring_attach(&ring, client->socket.fd, other));
    close(other);
}

TEST(what_a_peer_sent_before_it_hung_up_still_arrives)
{
    assert_int_equal(link_send(client, "last", 4, true), 4);
    assert_true(link_flush(client));
    require(shutdown(client->socket.fd, SHUT_RDWR) == 0);
    assert_int_equal(link_send(daemon_end, "late", 4, true), 4);
    assert_false(link_flush(daemon_end));
    assert_true(link_has_ended(daemon_end));
    assert_int_equal(link_receive(daemon_end, buffer, 100), 4);
    assert_memory_equal(buffer, "last", 4);
}

/* ---- Two threads ---- */

/* The sides take turns to send a message. Both know its size, and each cuts it in its own way. */
struct talker {
    struct link *link;
    const uint32_t *sizes;
    size_t count;
    unsigned short seed[3];
    uint64_t position;
    size_t sleep_count;
    const char *fault;
    uint8_t bytes[2 * RING_BYTES];
};

/* A message is the next stretch of these, round and round. No size of the link divides them. */
enum { PERIOD = 65521 };
static uint8_t pattern[PERIOD + 2 * RING_BYTES];

static void await(struct talker *talker, bool is_sending)
{
    struct link *link = talker->link;
    struct pollfd socket = {link->socket.fd, is_sending ? POLLOUT : POLLIN, 0};
    bool is_ready = false;
    if (link_has_ring(link)) {
        socket.events = POLLIN;
        (void)link_flush(link);
        ring_set_asleep(&link->ring, true);
        is_ready = is_sending ? ring_can_send(&link->ring) : ring_can_receive(&link->ring);
    }
    talker->sleep_count += !is_ready;
    if (!is_ready && poll(&socket, 1, PATIENCE_MS) == 0)
        talker->fault = "a wake-up was lost";
    if (link_has_ring(link))
        ring_set_asleep(&link->ring, false);
    link_note_input(link);
    if (link_has_ended(link))
        talker->fault = "the link has ended";
}

static void pass_message(struct talker *talker, size_t size, bool is_sending)
{
    const uint8_t *message = pattern + talker->position % PERIOD;
    talker->position += size;
    for (size_t done = 0; done < size && !talker->fault;) {
        size_t step = 1 + (size_t)nrand48(talker->seed) % (2 * size);
        step = min_u64(step, size - done);
        size_t count = is_sending
                           ? link_send(talker->link, message + done, step, done + step == size)
                           : link_receive(talker->link, talker->bytes + done, step);
        done += count;
        if (count == 0)
            await(talker, is_sending);
    }
    while (is_sending && !talker->fault && !link_flush(talker->link))
        await(talker, true);
    if (!is_sending && !talker->fault && memcmp(talker->bytes, message, size) != 0)
        talker->fault = "other bytes arrived than were sent";
}

static void *talk(void *argument)
{
    struct talker *talker = argument;
    for (size_t i = 0; i < talker->count && !talker->fault; i++)
        pass_message(talker, talker->sizes[i], talker->link == &pair.links[i % 2]);
    if (talker->fault)
        (void)shutdown(talker->link->socket.fd, SHUT_RDWR);
    return NULL;
}

/* Most messages are tiny, since a wake-up can only be lost as a side falls asleep. */
static void converse(void)
{
    static struct talker talkers[2];
    static uint32_t sizes[3000];
    pthread_t thread;
    seed = 1;
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = i < PERIOD ? (uint8_t)next_random() : pattern[i - PERIOD];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint64_t most = i % 101 == 0 ? 2 * RING_BYTES : i % 11 == 0 ? 40 * KIB : 100;
        sizes[i] = (uint32_t)(1 + random_below(most));
    }
    for (unsigned short side = 0; side < 2; side++)
        talkers[side] = (struct talker){
            .link = &pair.links[side], .sizes = sizes, .count = COUNT_OF(sizes), .seed = {side}};

    require(pthread_create(&thread, NULL, talk, &talkers[RING_DAEMON]) == 0);
    talk(&talkers[RING_CLIENT]);
    require(pthread_join(thread, NULL) == 0);
    const char *faults[] = {talkers[RING_CLIENT].fault, talkers[RING_DAEMON].fault};
    if (faults[0] || faults[1])
        fail_msg("client: %s; daemon: %s", faults[0] ? faults[0] : "", faults[1] ? faults[1] : "");
    assert_true(talkers[RING_CLIENT].sleep_count + talkers[RING_DAEMON].sleep_count > 0);
}

TEST(two_threads_talk_by_a_socket)
{
    converse();
}

TEST(two_threads_talk_by_a_ring_whose_positions_wrap_around)
{
    share_one_mapping();
    start_ring_at(UINT64_MAX - 3 * RING_BYTES - 7);
    converse();
    assert_in_range(client->ring.written, RING_BYTES, GIB);
}

#define ON_RING(test) cmocka_unit_test_setup_teardown(test, open_ring, close_pair)
#define ON_SOCKETS(test) cmocka_unit_test_setup_teardown(test, open_sockets, close_pair)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RING(a_ring_takes_its_size_and_no_more_until_the_peer_reads),
        ON_RING(only_a_side_that_sleeps_is_woken_and_just_once),
        ON_RING(a_writer_that_sleeps_is_woken_by_room),
        ON_RING(an_impossible_sign_breaks_the_ring_for_good),
        ON_RING(a_revoked_ring_has_no_memory_and_its_zeros_are_not_taken_for_bytes),
        ON_RING(a_client_cannot_resize_a_ring_and_takes_none_of_another_size),
        ON_SOCKETS(what_a_peer_sent_before_it_hung_up_still_arrives),
        ON_SOCKETS(two_threads_talk_by_a_socket),
        ON_RING(two_threads_talk_by_a_ring_whose_positions_wrap_around),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
