#include "client/src/calls/transport/search.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "client/src/calls/transport/channels.h"
#include "common/dns.h"

/* How long an address may take to answer, and how long its answer is believed. */
#define ANSWER_TIME (2 * SECOND)
/* Before the name is looked up again, and before another of its addresses that failed is asked. */
#define LOOKUP_PAUSE (100 * MILLISECOND)
/* Before the present address is. */
#define PRESENT_PAUSE (10 * MILLISECOND)
/* The daemon may have gone for good, so the pauses grow by their own length in each such time. */
#define SLOWING_TIME (10 * SECOND)
enum { MOST_SLOWING = 10 };
/* What a search has learnt is out of date once nobody has taken it further for this long. */
#define LONGEST_NEGLECT SECOND

enum finding { NOT_HEARD_YET, NO_ANSWER, OTHER_ANSWER, THE_INSTANCE };

/* The question to one address. */
struct inquiry {
    struct rpc_channel *channel;
    struct rpc_stream *stream; /* NULL unless it is under way. */
    enum finding finding;      /* The latest. */
    uint64_t due_at;
    uint64_t pause; /* After a failure. */
};

/* Another address of the name. */
struct candidate {
    struct address address;
    struct rpc_peer peer;
    struct inquiry inquiry;
    LIST_ENTRY(candidate) in_search;
};

struct search {
    const struct rpc_peer *peer;
    PbListDevicesRequest request;
    struct rpc_unary call;
    _Atomic uint64_t began_at; /* 0 unless it is under way. */
    _Atomic uint64_t stepped_at, ended_at;

    pthread_mutex_t lock; /* It guards the rest. It is only ever tried, so nobody waits for it. */
    struct inquiry present;
    uint64_t replaced_at; /* When something else first answered there, or 0. */
    struct dns_lookup *lookup;
    uint64_t lookup_due_at;
    bool has_candidates; /* A look-up has told which there are. */
    LIST_HEAD(, candidate) candidates;
};

struct search *search_new(const struct rpc_peer *peer)
{
    struct search *search = malloc(sizeof *search);
    if (!search)
        return NULL;
    *search = (struct search){.peer = peer, .request = pb_list_devices_request()};
    search->call = UNARY(list_devices, &search->request, ANSWER_TIME);
    pthread_mutex_init(&search->lock, NULL);
    return search;
}

static void inquiry_clear(struct inquiry *inquiry)
{
    if (inquiry->stream)
        rpc_stream_cancel(inquiry->stream);
    *inquiry = (struct inquiry){0};
}

static void drop_candidate(struct candidate *candidate)
{
    struct rpc_channel *channel = candidate->inquiry.channel;
    LIST_REMOVE(candidate, in_search);
    inquiry_clear(&candidate->inquiry);
    rpc_channel_free(channel);
    free(candidate);
}

static bool is_same(const struct address *a, const struct address *b)
{
    return strcmp(a->text, b->text) == 0;
}

static bool is_among(const struct address *address, const struct dns_result *result)
{
    for (size_t i = 0; i < result->count; i++)
        if (is_same(&result->addresses[i], address))
            return true;
    return false;
}

static void keep_candidates_among(struct search *search, const struct dns_result *result)
{
    for (struct candidate *each = LIST_FIRST(&search->candidates), *next; each; each = next) {
        next = LIST_NEXT(each, in_search);
        if (!is_among(&each->address, result))
            drop_candidate(each);
    }
}

static void clear(struct search *search)
{
    keep_candidates_among(search, &(struct dns_result){0});
    inquiry_clear(&search->present);
    dns_release(search->lookup);
    search->lookup = NULL;
    search->has_candidates = false;
    search->replaced_at = 0;
    search->began_at = 0;
}

void search_free(struct search *search)
{
    if (!search)
        return;
    clear(search);
    pthread_mutex_destroy(&search->lock);
    free(search);
}

/* ---- Asking one address ---- */

static uint64_t time_after(const struct search *search, uint64_t pause)
{
    uint64_t now = monotonic_ns();
    return now + pause * min_u64(1 + (now - search->began_at) / SLOWING_TIME, MOST_SLOWING);
}

/* A refusal of the credentials is an answer too, which the calls that wait should get to hear. */
static enum finding finding_of(const PbListDevicesResponse *reply, const gpupool_error *error,
                               uint64_t instance_id)
{
    if (error_is_transport(error) && !error_is(error, STATUS_TLS_FAILED))
        return NO_ANSWER;
    return reply && reply->instance_id == instance_id ? THE_INSTANCE : OTHER_ANSWER;
}

/* Gives whether the instance has answered. */
static bool inquire(const struct search *search, struct inquiry *inquiry, uint64_t instance_id,
                    uint64_t until)
{
    if (!inquiry->stream && monotonic_ns() >= inquiry->due_at)
        inquiry->stream =
            rpc_call_begin(inquiry->channel, &search->call, monotonic_ns() + ANSWER_TIME);
    if (!inquiry->stream || !rpc_call_wait(inquiry->stream, until))
        return false;

    PbListDevicesResponse *reply = NULL;
    gpupool_error *error = rpc_call_end(inquiry->stream, &search->call, NULL, &reply);
    inquiry->stream = NULL;
    inquiry->due_at = time_after(search, reply ? ANSWER_TIME : inquiry->pause);
    inquiry->finding = finding_of(reply, error, instance_id);
    error_free(error);
    wire_free(reply);
    return inquiry->finding == THE_INSTANCE;
}

/* ---- The name's other addresses ---- */

/* Without memory, a later look-up tries again. */
static void add_candidate(struct search *search, const struct address *address)
{
    struct candidate *candidate;
    LIST_FOREACH (candidate, &search->candidates, in_search)
        if (is_same(&candidate->address, address))
            return;
    candidate = calloc(1, sizeof *candidate);
    if (!candidate)
        return;
    candidate->address = *address;
    candidate->inquiry.pause = LOOKUP_PAUSE;
    candidate->peer = (struct rpc_peer){&candidate->address, search->peer->host_name,
                                        .credentials = search->peer->credentials};
    if (may_send_token_to(&candidate->peer))
        error_free(rpc_channel_new(&candidate->peer, &candidate->inquiry.channel));
    if (candidate->inquiry.channel)
        LIST_INSERT_HEAD(&search->candidates, candidate, in_search);
    else
        free(candidate);
}

/* A daemon that is only slow, and that the name still has, is no reason to ask the whole fleet. */
static void take_addresses(struct search *search, const struct dns_result *result)
{
    const struct address *present = search->peer->address;
    if (search->present.finding == NOT_HEARD_YET && is_among(present, result))
        return;
    keep_candidates_among(search, result);
    for (size_t i = 0; i < result->count; i++)
        if (!is_same(&result->addresses[i], present))
            add_candidate(search, &result->addresses[i]);
    search->has_candidates = true;
}

static void look_up(struct search *search)
{
    if (!search->lookup && monotonic_ns() >= search->lookup_due_at) {
        struct address name;
        address_set_tcp(&name, search->peer->host_name, search->peer->address->port);
        error_free(dns_start(&name, &search->lookup));
    }
    const struct dns_result *result = search->lookup ? dns_poll(search->lookup) : NULL;
    if (!result)
        return;
    if (result->is_final)
        take_addresses(search, result);
    dns_release(search->lookup);
    search->lookup = NULL;
    search->lookup_due_at = time_after(search, LOOKUP_PAUSE);
}

/* ---- Steps ---- */

static bool is_nowhere_else(const struct search *search)
{
    const struct candidate *candidate;
    if (monotonic_ns() >= search->replaced_at + ANSWER_TIME)
        return true;
    LIST_FOREACH (candidate, &search->candidates, in_search)
        if (candidate->inquiry.finding == NOT_HEARD_YET)
            return false;
    return search->has_candidates;
}

/* Gives whether the search is over. */
static bool advance(struct search *search, const struct search_goal *goal, uint64_t until)
{
    if (inquire(search, &search->present, goal->instance_id, until))
        return true;
    if (search->present.finding == OTHER_ANSWER && !search->replaced_at) {
        search->replaced_at = monotonic_ns();
        search->has_candidates = false;
        search->lookup_due_at = 0;
    }
    look_up(search);

    struct candidate *candidate;
    LIST_FOREACH (candidate, &search->candidates, in_search) {
        if (inquire(search, &candidate->inquiry, goal->instance_id, monotonic_ns())) {
            goal->on_moved(goal->context, &candidate->address);
            return true;
        }
    }
    return search->replaced_at && is_nowhere_else(search);
}

bool search_is_under_way(const struct search *search)
{
    return search->began_at && monotonic_ns() < search->stepped_at + LONGEST_NEGLECT;
}

uint64_t search_ended_at(const struct search *search)
{
    return search->ended_at;
}

void search_step(struct search *search, const struct search_goal *goal, uint64_t until)
{
    if (pthread_mutex_trylock(&search->lock) != 0)
        return;
    if (!search_is_under_way(search)) {
        clear(search);
        search->present = (struct inquiry){.channel = goal->channel, .pause = PRESENT_PAUSE};
        search->began_at = monotonic_ns();
        /* Mostly only a connection has broken, and the daemon is where it was. */
        search->lookup_due_at = search->began_at + LOOKUP_PAUSE;
    }
    if (advance(search, goal, until)) {
        clear(search);
        search->ended_at = monotonic_ns();
    }
    search->stepped_at = monotonic_ns();
    pthread_mutex_unlock(&search->lock);
}
