/* Reserving on the tightest devices, in a race with every other client. */
#include <stdlib.h>
#include <string.h>

#include "client/src/api/enter.h"
#include "client/src/base/struct_size.h"
#include "client/src/fleet/fits.h"
#include "client/src/fleet/ordinals.h"
#include "common/random.h"
#include "common/units.h"

/* However short the timeout, a lost race is followed by another look. */
enum { LEAST_ROUNDS = 3 };
#define FIRST_PAUSE (2 * MILLISECOND)
enum { MOST_PAUSE_DOUBLINGS = 7 };

/* A device that refused. If it has granted nothing since it was looked at, then no race was lost
 * there, and asking again would bring the same answer. */
struct refusal {
    uint64_t instance_id, grants;
    size_t position;
};

struct placement {
    gpupool_client *client;
    struct fit_request request;
    gpupool_lease_options lease_options;

    gpupool_lease **leases;
    size_t lease_count;

    /* The servers that are still asked. One that fails is left out, so it costs time only once. */
    uint64_t *serials;
    size_t server_count;
    size_t failed_server_count;
    gpupool_error *first_server_error;

    struct refusal *refusals;
    size_t refusal_count;
    gpupool_error *last_refusal;
};

static bool is_still_asked(const struct server *server, const void *context)
{
    const struct placement *placement = context;
    for (size_t i = 0; i < placement->server_count; i++)
        if (placement->serials[i] == server->serial)
            return true;
    return false;
}

static void note_failed_server(struct placement *placement, const struct server *server,
                               const gpupool_error *error)
{
    for (size_t i = 0; server && i < placement->server_count; i++)
        if (placement->serials[i] == server->serial)
            placement->serials[i] = 0;
    if (placement->failed_server_count == 0)
        placement->first_server_error = error_copy(error);
    placement->failed_server_count++;
}

static gpupool_error *ask_servers(struct placement *placement, struct fanout *fanout)
{
    bool is_first = !placement->serials;
    struct fanout_filter filter = {is_still_asked, placement, .skips_dns = true};
    if (is_first)
        filter =
            (struct fanout_filter){fit_request_includes, &placement->request, .skips_dns = false};
    TRY(ordinals_list_devices(placement->client, filter, 0, fanout));
    if (is_first) {
        placement->serials = calloc(fanout->count + 1, sizeof(uint64_t));
        if (!placement->serials)
            return error_no_memory();
    }
    for (size_t i = 0; i < fanout->count; i++) {
        const struct answer *answer = &fanout->answers[i];
        if (answer->error)
            note_failed_server(placement, answer->server, answer->error);
        else if (is_first)
            placement->serials[placement->server_count++] = answer->server->serial;
    }
    return NULL;
}

static struct refusal refusal_by(const struct fit *fit)
{
    const PbMemoryStats *stats = fit_device(fit)->stats;
    return (struct refusal){fit->answer->reply->instance_id,
                            stats->leases_granted + stats->num_allocs, fit->position};
}

static bool would_refuse_again(const struct placement *placement, const struct fit *fit)
{
    struct refusal now = refusal_by(fit);
    for (size_t i = 0; i < placement->refusal_count; i++)
        if (memcmp(&placement->refusals[i], &now, sizeof now) == 0)
            return true;
    return false;
}

/* Takes the error. */
static gpupool_error *note_refusal(struct placement *placement, const struct fit *fit,
                                   gpupool_error *error)
{
    error_free(placement->last_refusal);
    placement->last_refusal = error;
    struct refusal *refusals =
        reallocarray(placement->refusals, placement->refusal_count + 1, sizeof *refusals);
    if (!refusals)
        return error_no_memory();
    placement->refusals = refusals;
    refusals[placement->refusal_count++] = refusal_by(fit);
    return NULL;
}

static void release_leases(struct placement *placement)
{
    while (placement->lease_count)
        error_free(gpupool_lease_release(placement->leases[--placement->lease_count]));
}

static gpupool_error *acquire(const struct placement *placement, const struct fit *fit,
                              gpupool_lease **out)
{
    return gpupool_lease_acquire(placement->client, fit->answer->ordinals[fit->position],
                                 &placement->lease_options, out);
}

static bool is_worth_trying(const struct placement *placement, const struct fit *fit,
                            const struct answer *only)
{
    return fit->verdict == VERDICT_FITS && (!only || fit->answer == only) &&
           !would_refuse_again(placement, fit);
}

/* What came of one look at the servers. */
struct round {
    bool has_tried;
    /* A server did not answer. Others may be down too, and a new look finds them all at once. */
    bool is_stale;
};

/* Fails only if no other device would do better. */
static gpupool_error *try_device(struct placement *placement, const struct fit *fit,
                                 struct round *round)
{
    INVARIANT(placement->lease_count < placement->request.options.count);
    gpupool_error *error = acquire(placement, fit, &placement->leases[placement->lease_count]);
    round->has_tried = true;
    if (!error)
        placement->lease_count++;
    if (!error || error_is(error, STATUS_INVALID_ARGUMENT))
        return error;
    if (!error_is_transport(error))
        return note_refusal(placement, fit, error);
    note_failed_server(placement, fit->answer->server, error);
    round->is_stale = true;
    error_free(error);
    return NULL;
}

/* Takes all the leases or none, from one server or with NULL from any. It stops as soon as too few
 * devices are left, so as not to spoil the race for a rival who can still win it. */
static gpupool_error *try_devices(struct placement *placement, const struct fits *fits,
                                  const struct answer *only, struct round *round)
{
    size_t wanted = placement->request.options.count, left = 0;
    for (size_t i = 0; i < fits->count; i++)
        if (is_worth_trying(placement, &fits->list[i], only))
            left++;
    for (size_t i = 0; i < fits->count && placement->lease_count < wanted &&
                       placement->lease_count + left >= wanted && !round->is_stale;
         i++) {
        if (is_worth_trying(placement, &fits->list[i], only)) {
            SUBTRACT(left, 1);
            TRY(try_device(placement, &fits->list[i], round));
        }
    }
    if (placement->lease_count < wanted)
        release_leases(placement);
    return NULL;
}

static gpupool_error *try_fits(struct placement *placement, const struct fits *fits,
                               struct round *round)
{
    size_t wanted = placement->request.options.count;
    if (fits_most_together(fits, VERDICT_FITS) < wanted)
        return NULL;
    if (!placement->leases)
        placement->leases = calloc(wanted, sizeof(gpupool_lease *));
    if (!placement->leases)
        return error_no_memory();
    if (!placement->request.options.same_host)
        return try_devices(placement, fits, NULL, round);
    for (size_t i = 0; i < fits->count && !placement->lease_count; i++)
        if (is_worth_trying(placement, &fits->list[i], NULL))
            TRY(try_devices(placement, fits, fits->list[i].answer, round));
    return NULL;
}

static gpupool_error *find_cause(const struct placement *placement, const struct fits *fits)
{
    const gpupool_error *server_error = placement->first_server_error;
    bool lacks_named_device = *placement->request.device && !fits_count(fits, NULL, VERDICT_FAILED);
    if (server_error && (!fits->count || lacks_named_device))
        return error_copy(server_error);
    bool seems_to_fit = fits_most_together(fits, VERDICT_FITS) >= placement->request.options.count;
    if (seems_to_fit)
        return error_copy(placement->last_refusal ? placement->last_refusal : server_error);

    gpupool_error *cause = fits_explain(fits);
    if (!server_error)
        return cause;
    gpupool_error *both =
        error_new(cause->status, "%s; no answer from %zu server%s (%s)", cause->message,
                  placement->failed_server_count, placement->failed_server_count == 1 ? "" : "s",
                  server_error->message);
    error_free(cause);
    return both;
}

static gpupool_error *explain_failure(const struct placement *placement, const struct fits *fits)
{
    const struct fit_request *request = &placement->request;
    gpupool_error *cause = find_cause(placement, fits);
    if (request->options.count == 1)
        return error_wrap(cause, "cannot reserve %s", format_size(request->size_bytes).text);
    return error_wrap(cause, "cannot reserve %s on each of %zu devices",
                      format_size(request->size_bytes).text, request->options.count);
}

/* Succeeds with the leases, or with none if it is worth looking again. */
static gpupool_error *run_round(struct placement *placement, uint64_t deadline)
{
    struct fanout fanout;
    struct fits fits = {0};
    struct round round = {0};
    gpupool_error *error = ask_servers(placement, &fanout);
    if (!error)
        error = fits_judge(placement->client, &placement->request, &fanout, &fits);
    if (!error)
        error = try_fits(placement, &fits, &round);
    bool is_over = !round.has_tried || (!round.is_stale && monotonic_ns() >= deadline);
    if (!error && !placement->lease_count && is_over)
        error = explain_failure(placement, &fits);
    free(fits.list);
    fanout_destroy(&fanout);
    return error;
}

/* A pause on purpose: rivals that each took some of what the other needs must not come back at the
 * same moment. */
static void pause_at_random(unsigned round)
{
    uint64_t pause = random_u64() % (FIRST_PAUSE << min_u64(round, MOST_PAUSE_DOUBLINGS));
    nanosleep(&(struct timespec){0, (long)pause}, NULL);
}

static gpupool_error *run_rounds(struct placement *placement)
{
    uint64_t deadline = UINT64_MAX;
    for (unsigned round = 0;; round++) {
        bool may_be_last = round + 1 >= LEAST_ROUNDS;
        TRY(run_round(placement, may_be_last ? deadline : UINT64_MAX));
        if (placement->lease_count)
            return NULL;
        /* From here, since hung servers may have used up a timeout in the first round. */
        if (round == 0)
            deadline = monotonic_ns() + placement->client->timeout;
        pause_at_random(round);
    }
}

static gpupool_error *read_request(struct placement *placement, uint64_t size_bytes,
                                   const gpupool_fit_options *options,
                                   const gpupool_lease_options *lease_options)
{
    gpupool_lease_options *lease = &placement->lease_options;
    const char **tenant = &placement->request.options.tenant;
    TRY(fit_request_read(size_bytes, options, &placement->request));
    TRY(read_options(lease_options, lease, sizeof *lease));
    if (!size_bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "a reservation cannot be of 0 bytes");
    if (lease->parent_lease_id)
        return error_new(STATUS_INVALID_ARGUMENT, "a lease with a reservation cannot be a child");
    if (lease->tenant && *lease->tenant) {
        if (*tenant && strcmp(*tenant, lease->tenant) != 0)
            return error_new(STATUS_INVALID_ARGUMENT, "the options name two different tenants");
        *tenant = lease->tenant;
    }
    lease->struct_size = sizeof *lease;
    lease->reserve_bytes = size_bytes;
    lease->tenant = *tenant;
    return NULL;
}

gpupool_error *gpupool_reserve(gpupool_client *client, uint64_t size_bytes,
                               const gpupool_fit_options *options,
                               const gpupool_lease_options *lease_options, gpupool_lease **out)
{
    ENTER(client, out);
    struct placement placement = {.client = client};
    TRY(read_request(&placement, size_bytes, options, lease_options));
    gpupool_error *error = run_rounds(&placement);
    if (error)
        release_leases(&placement);
    for (size_t i = 0; i < placement.lease_count; i++)
        out[i] = placement.leases[i];
    error_free(placement.first_server_error);
    error_free(placement.last_refusal);
    free(placement.refusals);
    free(placement.serials);
    free(placement.leases);
    return error;
}
