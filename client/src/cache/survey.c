#include "client/src/cache/survey.h"

#include <stdlib.h>

#include "client/src/calls/transport/key_call.h"
#include "client/src/fleet/dns_names.h"
#include "client/src/fleet/servers.h"
#include "common/signals.h"

#define LOOKUP_INTERVAL (2 * SECOND)
/* Between the probes of a server that is up. */
#define PROBE_INTERVAL (5 * SECOND)
/* Between those of one that is down. Each pause is twice the one before. */
#define FIRST_PAUSE (25 * MILLISECOND)
enum { MAX_DOUBLINGS = 5 };
/* A server that answers probes but keeps batches waiting is left out for longer each time. */
#define LONGEST_REST MINUTE

/* ---- Members, with the lock held ---- */

static void outdate_ranking(struct survey *survey)
{
    ranking_release(survey->ranking);
    survey->ranking = NULL;
}

/* Takes both, of which one at most is not NULL. */
static void set_state(struct survey *survey, struct member *member, PbListDevicesResponse *devices,
                      gpupool_error *refusal)
{
    if (devices || refusal || member->devices || member->refusal)
        outdate_ranking(survey);
    wire_free(member->devices);
    error_free(member->refusal);
    member->devices = devices;
    member->refusal = refusal;
}

static bool has_member(const struct survey *survey, const struct server *server)
{
    const struct member *member;
    LIST_FOREACH (member, &survey->members, in_survey)
        if (member->server == server)
            return true;
    return false;
}

/* Without memory it adds the rest at a later turn. */
static void add_members(struct survey *survey)
{
    gpupool_client *client = survey->client;
    if (survey->servers_version == client->servers_version)
        return;
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        if (server->has_left || has_member(survey, server))
            continue;
        struct member *member = calloc(1, sizeof *member);
        if (!member)
            return;
        member->server = server;
        server->fanout_count++;
        LIST_INSERT_HEAD(&survey->members, member, in_survey);
    }
    survey->servers_version = client->servers_version;
}

static void remove_member(struct survey *survey, struct member *member)
{
    INVARIANT(member->ranking_count == 0 && !pending_call_is_under_way(&member->probe));
    set_state(survey, member, NULL, NULL);
    SUBTRACT(member->server->fanout_count, 1);
    LIST_REMOVE(member, in_survey);
    free(member);
    survey->servers_version = 0; /* Its server may come back. */
}

static void remove_those_that_left(struct survey *survey)
{
    bool has_removed = false;
    for (struct member *member = LIST_FIRST(&survey->members), *next; member; member = next) {
        next = LIST_NEXT(member, in_survey);
        if (!member->server->has_left)
            continue;
        set_state(survey, member, NULL, NULL);
        if (member->ranking_count == 0 && !pending_call_is_under_way(&member->probe)) {
            remove_member(survey, member);
            has_removed = true;
        }
    }
    if (has_removed)
        servers_sweep(survey->client);
}

/* ---- Probes, with the lock held, which they drop meanwhile ---- */

static void note_answer(struct survey *survey, struct member *member, PbListDevicesResponse *reply)
{
    uint64_t now = monotonic_ns();
    member->failure_count = 0;
    member->has_failed_tls = false;
    member->is_known = true;
    if (now < member->rests_until) {
        member->due_at = member->rests_until;
        wire_free(reply);
        return;
    }
    if (!member->devices) {
        member->rejoined_at = now;
        channels_note_return(member->server);
    }
    member->due_at = now + PROBE_INTERVAL;
    set_state(survey, member, reply, NULL);
}

/* Takes the error. A daemon that dies in a handshake looks like one whose certificate is refused,
 * so that counts only the second time in a row. */
static void note_failure(struct survey *survey, struct member *member, gpupool_error *error,
                         bool is_refusal)
{
    bool has_failed_tls = error_is(error, STATUS_TLS_FAILED);
    is_refusal = is_refusal || (has_failed_tls && member->has_failed_tls);
    member->has_failed_tls = has_failed_tls;
    member->is_known = member->is_known || is_refusal || !has_failed_tls;
    member->due_at =
        monotonic_ns() + (FIRST_PAUSE << min_u64(member->failure_count, MAX_DOUBLINGS));
    member->failure_count++;
    set_state(survey, member, NULL, is_refusal ? error : NULL);
    if (!is_refusal)
        error_free(error);
}

static void begin_probe(struct survey *survey, struct member *member, const struct rpc_unary *call)
{
    gpupool_client *client = survey->client;
    uint64_t now = monotonic_ns();
    member->probed_at = now;
    client_unlock(client);
    gpupool_error *error = credentials_check_exposure(client->credentials, member->server->address);
    if (!error)
        member->probe =
            pending_call_begin(member->server, call, now + call->timeout, GAP_NOT_AWAITED);
    client_lock(client);
    if (error)
        note_failure(survey, member, error, true);
}

static void await_probe(struct survey *survey, struct member *member, uint64_t until)
{
    PbListDevicesResponse *reply = NULL;
    client_unlock(survey->client);
    bool is_over = pending_call_wait(&member->probe, until);
    gpupool_error *error = is_over ? pending_call_end(&member->probe, &reply) : NULL;
    client_lock(survey->client);
    if (error)
        note_failure(survey, member, error, error_is_refusal(error));
    else if (is_over)
        note_answer(survey, member, reply);
}

/* ---- The thread ---- */

/* Returns whether a look-up is under way. */
static bool follow_servers(struct survey *survey)
{
    gpupool_client *client = survey->client;
    if (!survey->looked_up_at ||
        (survey->is_ready && monotonic_ns() >= survey->looked_up_at + LOOKUP_INTERVAL))
        survey->looked_up_at = dns_names_look_up(client);
    bool is_looking_up = dns_names_collect(client, survey->looked_up_at) > 0;
    remove_those_that_left(survey);
    add_members(survey);
    return is_looking_up;
}

/* Does what is due, and waits for the next thing. Only this thread changes the list of members. */
static void take_turn(struct survey *survey, const struct rpc_unary *call)
{
    gpupool_client *client = survey->client;
    bool is_looking_up = follow_servers(survey);
    struct member *member, *awaited = NULL;
    LIST_FOREACH (member, &survey->members, in_survey) {
        if (pending_call_is_under_way(&member->probe))
            await_probe(survey, member, monotonic_ns());
        else if (monotonic_ns() >= member->due_at && !member->server->has_left)
            begin_probe(survey, member, call);
    }

    bool knows_all = !is_looking_up;
    uint64_t due_at = monotonic_ns() + LOOKUP_INTERVAL;
    LIST_FOREACH (member, &survey->members, in_survey) {
        if (pending_call_is_under_way(&member->probe))
            awaited = member;
        else if (!member->server->has_left)
            due_at = min_u64(due_at, member->due_at);
        knows_all = knows_all && (member->is_known || member->server->has_left);
    }
    if (knows_all && !survey->is_ready) {
        survey->is_ready = true;
        pthread_cond_broadcast(&survey->became_ready);
    }

    if (awaited)
        await_probe(survey, awaited, monotonic_ns() + PENDING_TURN);
    else if (is_looking_up)
        dns_names_wait(client, survey->looked_up_at, monotonic_ns() + PENDING_TURN);
    else if (!client->is_closing)
        client_wait(client, &survey->wake, due_at);
}

static void *run_survey(void *argument)
{
    struct survey *survey = argument;
    gpupool_client *client = survey->client;
    PbListDevicesRequest request = pb_list_devices_request();
    struct rpc_unary call = UNARY(list_devices, &request, client->timeout);
    client_lock(client);
    while (!client->is_closing)
        take_turn(survey, &call);
    client_unlock(client);
    struct member *member;
    LIST_FOREACH (member, &survey->members, in_survey)
        if (pending_call_is_under_way(&member->probe))
            pending_call_abandon(&member->probe);
    return NULL;
}

void survey_init(struct survey *survey, gpupool_client *client)
{
    *survey = (struct survey){.client = client};
    condition_init(&survey->wake);
    condition_init(&survey->became_ready);
}

void survey_destroy(struct survey *survey)
{
    INVARIANT(survey->client->is_closing);
    pthread_cond_signal(&survey->wake);
    if (survey->is_started)
        pthread_join(survey->thread, NULL);
    client_lock(survey->client);
    outdate_ranking(survey);
    for (struct member *member = LIST_FIRST(&survey->members), *next; member; member = next) {
        next = LIST_NEXT(member, in_survey);
        remove_member(survey, member);
    }
    client_unlock(survey->client);
    pthread_cond_destroy(&survey->became_ready);
    pthread_cond_destroy(&survey->wake);
}

/* ---- For batches ---- */

static gpupool_error *await_first_round(struct survey *survey, const _Atomic bool *is_cancelled)
{
    if (!survey->is_started) {
        sigset_t previous = signals_block_all();
        survey->is_started = pthread_create(&survey->thread, NULL, run_survey, survey) == 0;
        signals_restore(&previous);
    }
    if (!survey->is_started)
        return error_no_thread();
    while (!survey->is_ready) {
        TRY(check_batch_cancelled(is_cancelled));
        client_wait(survey->client, &survey->became_ready, monotonic_ns() + PENDING_TURN);
    }
    return NULL;
}

static gpupool_error *update_ranking(struct survey *survey)
{
    if (survey->ranking)
        return NULL;
    const struct member *member;
    LIST_FOREACH (member, &survey->members, in_survey)
        if (member->refusal)
            return error_copy(member->refusal);
    survey->ranking = ranking_new(&survey->members);
    return survey->ranking ? NULL : error_no_memory();
}

gpupool_error *survey_take_ranking(struct survey *survey, const _Atomic bool *is_cancelled,
                                   struct ranking **out)
{
    client_lock(survey->client);
    gpupool_error *error = await_first_round(survey, is_cancelled);
    if (!error)
        error = update_ranking(survey);
    if (!error) {
        survey->ranking->reference_count++;
        *out = survey->ranking;
    }
    client_unlock(survey->client);
    return error;
}

void survey_give_ranking(struct survey *survey, struct ranking *ranking)
{
    client_lock(survey->client);
    ranking_release(ranking);
    client_unlock(survey->client);
}

static void probe_soon(struct survey *survey, struct member *member)
{
    uint64_t soon = max_u64(member->probed_at + FIRST_PAUSE, member->rests_until);
    member->due_at = min_u64(member->due_at, soon);
    pthread_cond_signal(&survey->wake);
}

void survey_note_down(struct survey *survey, struct member *member, bool has_timed_out)
{
    gpupool_client *client = survey->client;
    client_lock(client);
    /* Calls that fail together count as one failure. */
    if (member->devices) {
        uint64_t now = monotonic_ns();
        if (now >= member->rejoined_at + client->timeout + LONGEST_REST)
            member->rest = 0;
        if (has_timed_out) {
            member->rests_until = now + member->rest;
            member->rest = min_u64(max_u64(2 * member->rest, client->timeout), LONGEST_REST);
        }
        set_state(survey, member, NULL, NULL);
        probe_soon(survey, member);
    }
    client_unlock(client);
}

void survey_note_doubt(struct survey *survey, struct member *member)
{
    client_lock(survey->client);
    probe_soon(survey, member);
    client_unlock(survey->client);
}
