/* Reserving on the tightest devices, in a race with every other client. */
#include <stdlib.h>

#include "client/src/fits.h"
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
    struct demand demand;
    gpupool_lease_options lease_options;

    gpupool_lease **leases;
    size_t lease_count;

    /* The servers that are still asked. One that fails is left out, so it costs time only once. */
    uint64_t *serials;
    size_t server_count;
    size_t silent_count;
    gpupool_error *first_silence;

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

static void note_silence(struct placement *placement, const struct server *server,
                         const gpupool_error *error)
{
    for (size_t i = 0; server && i < placement->server_count; i++)
        if (placement->serials[i] == server->serial)
            placement->serials[i] = 0;
    if (!placement->silent_count++)
        placement->first_silence = error_copy(error);
}

static gpupool_error *look(struct placement *placement, struct survey *survey)
{
    bool is_first = !placement->serials;
    TRY(survey_devices(placement->client,
                       is_first ? (struct audience){demand_includes, &placement->demand, false}
                                : (struct audience){is_still_asked, placement, true},
                       0, survey));
    if (is_first && !(placement->serials = calloc(survey->count + 1, sizeof(uint64_t))))
        return error_no_memory();
    for (size_t i = 0; i < survey->count; i++) {
        const struct answer *answer = &survey->answers[i];
        if (answer->error)
            note_silence(placement, answer->server, answer->error);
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

static void release_all(struct placement *placement)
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
    bool is_stale; /* A server went silent. Others may have, and a new look finds them all at once.
                    */
};

/* Fails only if no other device would do better. */
static gpupool_error *try_device(struct placement *placement, const struct fit *fit,
                                 struct round *round)
{
    gpupool_error *error = acquire(placement, fit, &placement->leases[placement->lease_count]);
    round->has_tried = true;
    placement->lease_count += !error;
    if (!error || error_is(error, STATUS_INVALID_ARGUMENT))
        return error;
    if (!error_is_transport(error))
        return note_refusal(placement, fit, error);
    note_silence(placement, fit->answer->server, error);
    round->is_stale = true;
    error_free(error);
    return NULL;
}

/* Takes all the leases or none, from one server or with NULL from any. It stops as soon as too few
 * devices are left, so as not to spoil the race for a rival who can still win it. */
static gpupool_error *try_devices(struct placement *placement, const struct fits *fits,
                                  const struct answer *only, struct round *round)
{
    size_t wanted = placement->demand.options.count, left = 0;
    for (size_t i = 0; i < fits->count; i++)
        left += is_worth_trying(placement, &fits->list[i], only);
    for (size_t i = 0; i < fits->count && placement->lease_count < wanted &&
                       placement->lease_count + left >= wanted && !round->is_stale;
         i++) {
        if (is_worth_trying(placement, &fits->list[i], only)) {
            left--;
            TRY(try_device(placement, &fits->list[i], round));
        }
    }
    if (placement->lease_count < wanted)
        release_all(placement);
    return NULL;
}

static gpupool_error *try_fits(struct placement *placement, const struct fits *fits,
                               struct round *round)
{
    size_t wanted = placement->demand.options.count;
    if (fits_most_together(fits, VERDICT_FITS) < wanted)
        return NULL;
    if (!placement->leases && !(placement->leases = calloc(wanted, sizeof(gpupool_lease *))))
        return error_no_memory();
    if (!placement->demand.options.same_host)
        return try_devices(placement, fits, NULL, round);
    for (size_t i = 0; i < fits->count && !placement->lease_count; i++)
        if (is_worth_trying(placement, &fits->list[i], NULL))
            TRY(try_devices(placement, fits, fits->list[i].answer, round));
    return NULL;
}

static gpupool_error *find_cause(const struct placement *placement, const struct fits *fits)
{
    const gpupool_error *silence = placement->first_silence;
    bool lacks_named_device = *placement->demand.device && !fits_count(fits, NULL, VERDICT_FAILED);
    if (silence && (!fits->count || lacks_named_device))
        return error_copy(silence);
    bool seems_to_fit = fits_most_together(fits, VERDICT_FITS) >= placement->demand.options.count;
    if (seems_to_fit)
        return error_copy(placement->last_refusal ? placement->last_refusal : silence);

    gpupool_error *cause = fits_explain(fits);
    if (!silence)
        return cause;
    gpupool_error *both = error_new(cause->status, "%s; no answer from %zu server%s (%s)",
                                    cause->message, placement->silent_count,
                                    placement->silent_count == 1 ? "" : "s", silence->message);
    error_free(cause);
    return both;
}

static gpupool_error *give_up(const struct placement *placement, const struct fits *fits)
{
    const struct demand *demand = &placement->demand;
    gpupool_error *cause = find_cause(placement, fits);
    if (demand->options.count == 1)
        return error_wrap(cause, "cannot reserve %s", format_size(demand->size_bytes).text);
    return error_wrap(cause, "cannot reserve %s on each of %zu devices",
                      format_size(demand->size_bytes).text, demand->options.count);
}

/* Succeeds with the leases, or with none if it is worth looking again. */
static gpupool_error *play_round(struct placement *placement, uint64_t deadline)
{
    struct survey survey;
    struct fits fits = {0};
    struct round round = {0};
    gpupool_error *error = look(placement, &survey);
    if (!error)
        error = fits_judge(placement->client, &placement->demand, &survey, &fits);
    if (!error)
        error = try_fits(placement, &fits, &round);
    bool is_over = !round.has_tried || (!round.is_stale && monotonic_ns() >= deadline);
    if (!error && !placement->lease_count && is_over)
        error = give_up(placement, &fits);
    free(fits.list);
    survey_destroy(&survey);
    return error;
}

/* Rivals that each took a part of what the other needs must not come back in step. */
static void pause_at_random(unsigned round)
{
    uint64_t pause = random_u64() % (FIRST_PAUSE << min_u64(round, MOST_PAUSE_DOUBLINGS));
    nanosleep(&(struct timespec){0, (long)pause}, NULL);
}

static gpupool_error *place(struct placement *placement)
{
    uint64_t deadline = UINT64_MAX;
    for (unsigned round = 0;; round++) {
        TRY(play_round(placement, round + 1 < LEAST_ROUNDS ? UINT64_MAX : deadline));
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
    const char **tenant = &placement->demand.options.tenant;
    TRY(demand_read(size_bytes, options, &placement->demand));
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
    gpupool_error *error = place(&placement);
    if (error)
        release_all(&placement);
    for (size_t i = 0; i < placement.lease_count; i++)
        out[i] = placement.leases[i];
    error_free(placement.first_silence);
    error_free(placement.last_refusal);
    free(placement.refusals);
    free(placement.serials);
    free(placement.leases);
    return error;
}
