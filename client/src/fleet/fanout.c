#include "client/src/fleet/fanout.h"

#include <stdlib.h>
#include <string.h>

#include "client/src/base/addresses.h"
#include "client/src/calls/call.h"
#include "client/src/fleet/dns_names.h"
#include "client/src/fleet/servers.h"

/* The share of the timeout for which look-ups may hold up the servers that are known already. */
enum { HEAD_START_DIVISOR = 10 };

/* A fan-out while it is under way. */
struct asking {
    struct fanout *fanout;
    struct fanout_filter filter;
    const struct rpc_unary *calls;
    size_t call_count;
    uint64_t began_at, head_start_ends_at, deadline;
    uint64_t servers_version; /* The client's, when servers were last added. */
    size_t asked_count;       /* The answers whose calls have begun. */

    bool is_calling; /* The look-ups have ended, or have had their head start. */
    size_t lookups_left, calls_left;
    struct pending_call *awaited; /* One of those calls. */
};

static gpupool_error *make_room(struct fanout *fanout, size_t more)
{
    struct answer *answers =
        reallocarray(fanout->answers, fanout->count + more + 1, sizeof *answers);
    if (!answers)
        return error_no_memory();
    fanout->answers = answers;
    return NULL;
}

static bool is_among(const struct server *server, const struct answer *answers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (answers[i].server == server)
            return true;
    return false;
}

static gpupool_error *add_servers(struct asking *asking)
{
    struct fanout *fanout = asking->fanout;
    gpupool_client *client = fanout->client;
    const struct fanout_filter *filter = &asking->filter;
    INVARIANT(client_is_locked(client));
    if (asking->servers_version == client->servers_version)
        return NULL;
    asking->servers_version = client->servers_version;
    TRY(make_room(fanout, client->server_count));
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        if (server->has_left || is_among(server, fanout->answers, asking->asked_count) ||
            (filter->includes && !filter->includes(server, filter->context)))
            continue;
        server->fanout_count++;
        fanout->answers[fanout->count++] = (struct answer){
            .server = server, .address = server->address->text, .entry = server->entry};
    }
    return NULL;
}

static void begin_call(const struct asking *asking, struct answer *answer, size_t index)
{
    /* One that has gone for good must not hold up the other servers' answers again and again. */
    enum gap_patience patience = asking->fanout->count > 1 ? GAP_AWAITED_ONCE : GAP_AWAITED;
    if (asking->filter.skips_gaps)
        patience = GAP_NOT_AWAITED;
    answer->calls[index] =
        pending_call_begin(answer->server, &asking->calls[index], asking->deadline, patience);
}

static void begin_calls(struct asking *asking)
{
    struct fanout *fanout = asking->fanout;
    while (asking->asked_count < fanout->count) {
        struct answer *answer = &fanout->answers[asking->asked_count++];
        struct server *server = answer->server;
        answer->error = credentials_check_exposure(fanout->client->credentials, server->address);
        for (size_t i = 0; i < asking->call_count && !answer->error; i++)
            begin_call(asking, answer, i);
    }
}

/* Whether the failure may be due to this process's slowness, and there is time to try again. One
 * that makes many connections at once on a busy machine can miss the daemon's handshake limit. */
static bool may_have_been_too_slow(const struct asking *asking, const gpupool_error *error)
{
    uint64_t now = monotonic_ns();
    return error_is(error, STATUS_UNAVAILABLE) && now >= asking->began_at + HANDSHAKE_LIMIT &&
           now < asking->deadline;
}

/* Ends a call that is answered or out of time. It may begin it once more, on a new connection. */
static void end_call(const struct asking *asking, struct answer *answer, size_t index)
{
    struct pending_call *call = &answer->calls[index];
    answer->address = call->address->text;
    gpupool_error *error = pending_call_end(call, &answer->replies[index]);
    if (!answer->is_repeated[index] && may_have_been_too_slow(asking, error)) {
        answer->is_repeated[index] = true;
        begin_call(asking, answer, index);
    }
    if (pending_call_is_under_way(call))
        error_free(error);
    else
        answer->error = error_first(answer->error, error);
}

/* Takes the answers as they come, since a call that failed may need time to be repeated or
 * explained. */
static void collect(struct asking *asking)
{
    asking->calls_left = 0;
    for (size_t position = 0; position < asking->asked_count; position++) {
        struct answer *answer = &asking->fanout->answers[position];
        for (size_t i = 0; i < asking->call_count; i++) {
            struct pending_call *call = &answer->calls[i];
            if (pending_call_is_under_way(call) && pending_call_wait(call, monotonic_ns()))
                end_call(asking, answer, i);
            if (pending_call_is_under_way(call)) {
                asking->awaited = call;
                asking->calls_left++;
            }
        }
    }
}

/* Before the deadline is set, so that a hung server with frees takes no other's time. */
static void flush_frees(gpupool_client *client)
{
    client_lock(client);
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        if (!server->has_frees)
            continue;
        client_unlock(client);
        error_free(server_flush_frees(server));
        client_lock(client);
    }
    client_unlock(client);
}

/* Takes in the look-ups that have ended, and calls the servers that have not been called. */
static gpupool_error *ask_new_servers(struct asking *asking)
{
    gpupool_client *client = asking->fanout->client;
    gpupool_error *error = NULL;
    client_lock(client);
    if (!asking->filter.skips_dns)
        asking->lookups_left = dns_names_collect(client, asking->began_at);
    if (!asking->lookups_left || monotonic_ns() >= asking->head_start_ends_at) {
        asking->is_calling = true;
        error = add_servers(asking);
    }
    client_unlock(client);
    begin_calls(asking);
    return error;
}

static void await_progress(const struct asking *asking)
{
    gpupool_client *client = asking->fanout->client;
    uint64_t until = UINT64_MAX; /* Each call and look-up has a deadline of its own. */
    if (!asking->is_calling)
        until = asking->head_start_ends_at;
    else if (asking->calls_left + asking->lookups_left > 1)
        until = monotonic_ns() + PENDING_TURN;

    if (asking->calls_left) {
        (void)pending_call_wait(asking->awaited, until);
    } else {
        client_lock(client);
        dns_names_wait(client, asking->began_at, until);
        client_unlock(client);
    }
}

/* Even after a failure, it ends every call that it has begun. */
static gpupool_error *ask_all(struct asking *asking)
{
    gpupool_client *client = asking->fanout->client;
    flush_frees(client);
    client_lock(client);
    if (asking->filter.skips_dns)
        asking->began_at = monotonic_ns();
    else
        asking->began_at = dns_names_look_up(client);
    client_unlock(client);
    asking->head_start_ends_at = asking->began_at + client->timeout / HEAD_START_DIVISOR;
    asking->deadline = asking->began_at + client->timeout;

    gpupool_error *error = ask_new_servers(asking);
    collect(asking);
    while (asking->calls_left || asking->lookups_left) {
        await_progress(asking);
        if (asking->lookups_left)
            error = error_first(error, ask_new_servers(asking));
        collect(asking);
    }
    return error;
}

static int compare_answers(const void *first, const void *second)
{
    const struct answer *a = first, *b = second;
    if (a->entry != b->entry)
        return compare_u64(a->entry, b->entry);
    return strverscmp(a->address, b->address);
}

/* Drops the servers that have left meanwhile, adds the names that failed, and sorts them all. */
static gpupool_error *finish_answers(struct fanout *fanout, bool uses_dns)
{
    INVARIANT(client_is_locked(fanout->client));
    gpupool_client *client = fanout->client;
    fanout_follow_moves(fanout);
    for (size_t i = fanout->count; i-- > 0;)
        if (fanout->answers[i].server->has_left)
            fanout_drop(fanout, i);
    servers_sweep(client);
    TRY(make_room(fanout, client->dns_name_count));
    for (size_t i = 0; uses_dns && i < client->dns_name_count; i++) {
        const struct dns_name *name = &client->dns_names[i];
        gpupool_error *error = dns_name_error(client, name);
        if (error)
            fanout->answers[fanout->count++] =
                (struct answer){.address = name->text, .entry = name->entry, .error = error};
    }
    qsort(fanout->answers, fanout->count, sizeof *fanout->answers, compare_answers);
    return NULL;
}

gpupool_error *fanout_ask(gpupool_client *client, struct fanout_filter filter,
                          const struct rpc_unary *calls, size_t call_count, struct fanout *out)
{
    INVARIANT(call_count <= MAX_FANOUT_CALLS);
    *out = (struct fanout){.client = client};
    struct asking asking = {
        .fanout = out, .filter = filter, .calls = calls, .call_count = call_count};
    TRY(ask_all(&asking));
    client_lock(client);
    gpupool_error *error = finish_answers(out, !filter.skips_dns);
    client_unlock(client);
    return error;
}

static void answer_clear(struct answer *answer)
{
    error_free(answer->error);
    for (size_t i = 0; i < MAX_FANOUT_CALLS; i++) {
        INVARIANT(!pending_call_is_under_way(&answer->calls[i]));
        wire_free(answer->replies[i]);
    }
    free(answer->ordinals);
}

void fanout_drop(struct fanout *fanout, size_t position)
{
    INVARIANT(client_is_locked(fanout->client) && position < fanout->count);
    struct answer *answer = &fanout->answers[position];
    SUBTRACT(answer->server->fanout_count, 1);
    answer_clear(answer);
    fanout->count--;
    memmove(answer, answer + 1, (fanout->count - position) * sizeof *answer);
}

const struct answer *fanout_answer_of(const struct fanout *fanout, const struct server *server)
{
    for (size_t i = 0; i < fanout->count; i++)
        if (fanout->answers[i].server == server &&
            fanout->answers[i].address == server->address->text)
            return &fanout->answers[i];
    return NULL;
}

void fanout_follow_moves(struct fanout *fanout)
{
    INVARIANT(client_is_locked(fanout->client));
    for (size_t i = fanout->count; i-- > 0;) {
        struct answer *answer = &fanout->answers[i];
        if (!answer->server || answer->address == answer->server->address->text)
            continue;
        struct server *there =
            addresses_find(fanout->client, answer->server->dns_name, answer->address);
        if (!there || fanout_answer_of(fanout, there)) {
            fanout_drop(fanout, i);
            continue;
        }
        SUBTRACT(answer->server->fanout_count, 1);
        there->fanout_count++;
        answer->server = there;
        answer->address = there->address->text;
    }
}

void fanout_destroy(struct fanout *fanout)
{
    client_lock(fanout->client);
    for (size_t i = 0; i < fanout->count; i++)
        if (fanout->answers[i].server)
            SUBTRACT(fanout->answers[i].server->fanout_count, 1);
    client_unlock(fanout->client);
    for (size_t i = 0; i < fanout->count; i++)
        answer_clear(&fanout->answers[i]);
    free(fanout->answers);
}

bool fanout_is_duplicate(const struct fanout *fanout, const struct answer *answer,
                         int (*rank)(const struct server *))
{
    INVARIANT(!answer->error);
    for (size_t i = 0; i < fanout->count; i++) {
        const struct answer *other = &fanout->answers[i];
        if (other->error || other->reply->instance_id != answer->reply->instance_id)
            continue;
        int other_rank = rank(other->server), own_rank = rank(answer->server);
        if (other_rank > own_rank || (other_rank == own_rank && other < answer))
            return true;
    }
    return false;
}
