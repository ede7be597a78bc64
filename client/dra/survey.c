#include "client/dra/survey.h"

#include "client/cli/support/or_exit.h"
#include "client/dra/audit.h"
#include "client/dra/chore.h"
#include "client/dra/counters.h"

/* In intervals. A daemon that restarts is briefly not ready and then away, which changes nothing.
 */
enum { AUDIT_PERIOD = 5, NOT_READY_GRACE = 3, AWAY_GRACE = 60 };

struct survey {
    struct chore chore;
    struct node *node;
    struct slices *slices;

    /* The node's lock guards the rest. */
    bool is_ready;
    uint64_t audited_at, audited_instance_id;
    uint64_t answered_at;
    uint64_t not_ready_count;
    uint64_t audited_capacities[MAX_DEVICES];
    struct offers offers;
};

/* The scheduler takes off what it has given to claims, so their reservations count as capacity. */
static uint64_t capacity_of(const struct node *node, const struct device *device)
{
    uint64_t bytes = device->reservable_bytes;
    for (struct claim *claim = node->claims; claim; claim = claim->next) {
        const struct share *share = claim_share(claim, device->properties.uuid);
        if (share && share->lease)
            bytes += share->bytes;
    }
    return round_down(bytes, CAPACITY_STEP);
}

/* A claim's lease that has ended unnoticed would count both as free and as reserved. */
static bool has_grown_since_audit(const struct survey *survey)
{
    const struct node *node = survey->node;
    for (size_t i = 0; i < node->devices.count; i++)
        if (capacity_of(node, &node->devices.items[i]) > survey->audited_capacities[i])
            return true;
    return false;
}

static gpupool_error *audit_if_due(struct survey *survey)
{
    struct node *node = survey->node;
    uint64_t instance_id = node->devices.instance_id;
    if (!node->needs_audit && instance_id == survey->audited_instance_id &&
        monotonic_ns() - survey->audited_at < AUDIT_PERIOD * node->options->interval &&
        !has_grown_since_audit(survey))
        return NULL;
    node->needs_audit = true;
    TRY(audit_claims(node));
    TRY(devices_read(node->client, &node->devices));
    if (node->devices.instance_id != instance_id)
        return error_new(STATUS_UNAVAILABLE, "it has just restarted");
    node->needs_audit = false;
    survey->audited_instance_id = instance_id;
    survey->audited_at = monotonic_ns();
    for (size_t i = 0; i < node->devices.count; i++)
        survey->audited_capacities[i] = capacity_of(node, &node->devices.items[i]);
    return NULL;
}

static gpupool_error *read_offers(struct survey *survey)
{
    struct node *node = survey->node;
    TRY(devices_read(node->client, &node->devices));
    TRY(audit_if_due(survey));
    survey->offers.count = 0;
    for (size_t i = 0; i < node->devices.count; i++) {
        const struct device *device = &node->devices.items[i];
        uint64_t bytes = capacity_of(node, device);
        if (bytes && !*device->properties.unavailable_reason)
            survey->offers.items[survey->offers.count++] =
                (struct offer){device->properties, bytes};
    }
    return NULL;
}

enum health { AWAY, NOT_READY, READY };

static int note_health(const gpupool_health_info *info, void *out)
{
    if (!info->error)
        *(enum health *)out = info->ready ? READY : NOT_READY;
    return 1;
}

static gpupool_error *look(void *state)
{
    struct survey *survey = state;
    struct node *node = survey->node;
    pthread_mutex_lock(&node->lock);
    gpupool_error *error = read_offers(survey);
    pthread_mutex_unlock(&node->lock);
    enum health health = AWAY;
    if (!error)
        error = gpupool_list_health(node->client, note_health, &health);

    pthread_mutex_lock(&node->lock);
    uint64_t now = monotonic_ns();
    survey->is_ready = health == READY;
    if (health != AWAY) {
        survey->answered_at = now;
        survey->not_ready_count = health == READY ? 0 : survey->not_ready_count + 1;
    }
    bool is_withdrawn = survey->not_ready_count > NOT_READY_GRACE ||
                        now - survey->answered_at > AWAY_GRACE * node->options->interval;
    if (is_withdrawn)
        survey->offers.count = 0;
    if (is_withdrawn || health == READY)
        slices_offer(survey->slices, &survey->offers);
    pthread_mutex_unlock(&node->lock);
    dra_counters.daemon_up = health != AWAY;
    dra_counters.surveyed_at = now;
    dra_counters.surveys_total++;
    return error;
}

void survey_publish_now(struct survey *survey)
{
    struct node *node = survey->node;
    pthread_mutex_lock(&node->lock);
    /* A daemon that has just failed to answer is not waited for again. */
    bool can_look = survey->is_ready && !node->needs_audit;
    gpupool_error *error = can_look ? read_offers(survey) : NULL;
    if (can_look && !error)
        slices_offer(survey->slices, &survey->offers);
    pthread_mutex_unlock(&node->lock);
    error_free(error);
    slices_await(survey->slices);
}

gpupool_error *survey_start(struct node *node, struct slices *slices, struct survey **out)
{
    uint64_t interval = node->options->interval;
    struct survey *survey = or_exit(calloc(1, sizeof *survey));
    survey->chore = (struct chore){.failure = "cannot use the daemon",
                                   .run = look,
                                   .state = survey,
                                   .period = interval,
                                   .period_after_failure = interval};
    survey->node = node;
    survey->slices = slices;
    dra_counters.surveyed_at = survey->answered_at = monotonic_ns();
    *out = survey;
    return chore_start(&survey->chore);
}
