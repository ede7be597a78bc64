#include "client/src/survey.h"

#include <stdlib.h>

#include "client/src/servers.h"

/* How long one server is waited for before the others' answers are collected. */
#define TURN (10 * MILLISECOND)

/* The share of the timeout for which look-ups may hold up the servers that are known already. */
enum { HEAD_START_DIVISOR = 10 };

struct inquiry {
    struct survey *survey;
    struct audience audience;
    const struct rpc_unary *calls;
    size_t call_count;
    uint64_t deadline;
    uint64_t roster_version; /* Of the servers that have been enlisted. */
    size_t asked_count;      /* The answers whose calls have begun. */
};

static gpupool_error *make_room(struct survey *survey, size_t more)
{
    struct answer *answers =
        reallocarray(survey->answers, survey->count + more + 1, sizeof *answers);
    if (!answers)
        return error_no_memory();
    survey->answers = answers;
    return NULL;
}

static bool is_among(const struct server *server, const struct answer *answers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (answers[i].server == server)
            return true;
    return false;
}

/* With the lock held. */
static gpupool_error *enlist(struct inquiry *inquiry)
{
    struct survey *survey = inquiry->survey;
    gpupool_client *client = survey->client;
    const struct audience *audience = &inquiry->audience;
    if (inquiry->roster_version == client->roster_version)
        return NULL;
    inquiry->roster_version = client->roster_version;
    TRY(make_room(survey, client->server_count));
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        if (server->has_left || is_among(server, survey->answers, inquiry->asked_count) ||
            (audience->includes && !audience->includes(server, audience->context)))
            continue;
        server->survey_count++;
        survey->answers[survey->count++] = (struct answer){
            .server = server, .address = server->address.text, .entry = server->entry};
    }
    return NULL;
}

static void begin_calls(struct inquiry *inquiry)
{
    struct survey *survey = inquiry->survey;
    while (inquiry->asked_count < survey->count) {
        struct answer *answer = &survey->answers[inquiry->asked_count++];
        struct server *server = answer->server;
        answer->error = credentials_check_route(survey->client->credentials, &server->address);
        for (size_t i = 0; i < inquiry->call_count && !answer->error; i++)
            if (!(answer->calls[i] =
                      rpc_call_begin_until(server->control, &inquiry->calls[i], inquiry->deadline)))
                answer->error = error_no_memory();
    }
}

/* Takes the answers as they come, since a call that failed may need time to be repeated or
 * explained. Returns one that is still awaited, if any. */
static struct rpc_stream *collect(const struct inquiry *inquiry)
{
    struct rpc_stream *awaited = NULL;
    for (size_t position = 0; position < inquiry->asked_count; position++) {
        struct answer *answer = &inquiry->survey->answers[position];
        for (size_t i = 0; i < inquiry->call_count; i++) {
            if (!answer->calls[i])
                continue;
            if (!rpc_call_wait(answer->calls[i], monotonic_ns())) {
                awaited = answer->calls[i];
                continue;
            }
            gpupool_error *error =
                rpc_call_end(answer->calls[i], &inquiry->calls[i], &answer->replies[i]);
            answer->error = error_first(answer->error, error);
            answer->calls[i] = NULL;
        }
    }
    return awaited;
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
        error_free(frees_flush(server));
        client_lock(client);
    }
    client_unlock(client);
}

static gpupool_error *gather(struct inquiry *inquiry)
{
    gpupool_client *client = inquiry->survey->client;
    bool has_names = !inquiry->audience.skips_names, is_enlisting = true;
    flush_frees(client);
    client_lock(client);
    uint64_t began_at = has_names ? servers_look_up(client) : monotonic_ns();
    client_unlock(client);
    inquiry->deadline = began_at + client->timeout;

    gpupool_error *error = NULL;
    for (;;) {
        if (is_enlisting) {
            client_lock(client);
            is_enlisting = has_names && servers_await_names(client, began_at);
            if (!is_enlisting || monotonic_ns() >= began_at + client->timeout / HEAD_START_DIVISOR)
                error = error_first(error, enlist(inquiry));
            client_unlock(client);
            begin_calls(inquiry);
        }
        struct rpc_stream *awaited = collect(inquiry);
        if (awaited)
            (void)rpc_call_wait(awaited, monotonic_ns() + TURN);
        else if (is_enlisting)
            servers_nap();
        else
            return error;
    }
}

static int compare_answers(const void *first, const void *second)
{
    const struct answer *a = first, *b = second;
    return a->entry != b->entry ? compare_u64(a->entry, b->entry)
                                : strverscmp(a->address, b->address);
}

/* With the lock held. */
static gpupool_error *conclude(struct survey *survey, bool has_names)
{
    gpupool_client *client = survey->client;
    for (size_t i = survey->count; i-- > 0;)
        if (survey->answers[i].server->has_left)
            survey_drop(survey, i);
    servers_sweep(client);
    TRY(make_room(survey, client->name_count));
    for (size_t i = 0; has_names && i < client->name_count; i++) {
        const struct fleet_name *name = &client->names[i];
        gpupool_error *error = servers_name_error(client, name);
        if (error)
            survey->answers[survey->count++] =
                (struct answer){.address = name->text, .entry = name->entry, .error = error};
    }
    qsort(survey->answers, survey->count, sizeof *survey->answers, compare_answers);
    return NULL;
}

gpupool_error *survey_ask(gpupool_client *client, struct audience audience,
                          const struct rpc_unary *calls, size_t call_count, struct survey *out)
{
    *out = (struct survey){.client = client};
    struct inquiry inquiry = {
        .survey = out, .audience = audience, .calls = calls, .call_count = call_count};
    TRY(gather(&inquiry));
    client_lock(client);
    gpupool_error *error = conclude(out, !audience.skips_names);
    client_unlock(client);
    return error;
}

static void answer_clear(struct answer *answer)
{
    error_free(answer->error);
    for (size_t i = 0; i < MOST_SURVEY_CALLS; i++)
        wire_free(answer->replies[i]);
    free(answer->ordinals);
}

void survey_drop(struct survey *survey, size_t position)
{
    struct answer *answer = &survey->answers[position];
    answer->server->survey_count--;
    answer_clear(answer);
    memmove(answer, answer + 1, (--survey->count - position) * sizeof *answer);
}

void survey_destroy(struct survey *survey)
{
    client_lock(survey->client);
    for (size_t i = 0; i < survey->count; i++)
        if (survey->answers[i].server)
            survey->answers[i].server->survey_count--;
    client_unlock(survey->client);
    for (size_t i = 0; i < survey->count; i++)
        answer_clear(&survey->answers[i]);
    free(survey->answers);
}
