#include "client/cli/commands/run/reserve_visible.h"

#include <stdlib.h>

#include "client/cli/support/device_format.h"
#include "client/cli/support/or_exit.h"
#include "common/units.h"

struct candidate {
    size_t device;
    /* All the devices of a reservation are of one group. With same_host, each daemon is a group. */
    uint64_t group;
    uint64_t room_bytes, total_bytes;
};

struct choice {
    const struct visible_gpus *visible;
    gpupool_client *client;
    const gpupool_fit_options *options;
    gpupool_lease_options lease;

    /* The devices that meet the conditions and are not hidden, the tightest first. */
    struct candidate *candidates;
    size_t count, hidden_count;
    gpupool_error *unreached; /* From the first server that did not answer. */
    gpupool_error *refusal;   /* From the last device that seemed to have room. */
};

static int note_candidate(const gpupool_fit_info *fit, void *context)
{
    struct choice *choice = context;
    if (!fit->device) {
        choice->unreached = error_first(choice->unreached, error_copy(fit->server->error));
    } else if (is_hidden_gpu(choice->visible, fit->device->properties)) {
        choice->hidden_count++;
    } else {
        choice->candidates = or_exit(
            reallocarray(choice->candidates, choice->count + 1, sizeof *choice->candidates));
        choice->candidates[choice->count++] = (struct candidate){
            .device = fit->device->device,
            .group = choice->options->same_host ? fit->server->instance_id : 0,
            .room_bytes = fit->room_bytes,
            .total_bytes = device_heap_bytes(fit->device),
        };
    }
    return 0;
}

/* Of the candidates in one group. */
struct counts {
    size_t with_room;    /* Now. */
    size_t large_enough; /* If they were empty. */
};

static struct counts count_in_group(const struct choice *choice, uint64_t group)
{
    struct counts counts = {0};
    for (size_t i = 0; i < choice->count; i++) {
        const struct candidate *each = &choice->candidates[i];
        if (each->group != group)
            continue;
        if (each->room_bytes >= choice->lease.reserve_bytes)
            counts.with_room++;
        if (each->total_bytes >= choice->lease.reserve_bytes)
            counts.large_enough++;
    }
    return counts;
}

/* Takes all the leases or none. */
static bool try_group(struct choice *choice, uint64_t group, gpupool_lease **out)
{
    size_t taken = 0;
    for (size_t i = 0; i < choice->count && taken < choice->options->count; i++) {
        const struct candidate *each = &choice->candidates[i];
        if (each->group != group || each->room_bytes < choice->lease.reserve_bytes)
            continue;
        gpupool_error *error =
            gpupool_lease_acquire(choice->client, each->device, &choice->lease, &out[taken]);
        if (error) {
            error_free(choice->refusal);
            choice->refusal = error;
        } else {
            taken++;
        }
    }
    if (taken == choice->options->count)
        return true;
    while (taken)
        error_free(gpupool_lease_release(out[--taken]));
    return false;
}

/* Says why no group would do. The status is NOT_FOUND where waiting would not help. */
static gpupool_error *explain(const struct choice *choice)
{
    struct counts best = {0};
    for (size_t i = 0; i < choice->count; i++) {
        struct counts counts = count_in_group(choice, choice->candidates[i].group);
        best.with_room = max_u64(best.with_room, counts.with_room);
        best.large_enough = max_u64(best.large_enough, counts.large_enough);
    }
    if (choice->refusal)
        return error_copy(choice->refusal);
    if (best.large_enough >= choice->options->count && best.with_room)
        return error_new(STATUS_OUT_OF_MEMORY, "it fits on only %zu", best.with_room);
    if (best.large_enough >= choice->options->count)
        return error_new(STATUS_OUT_OF_MEMORY, "the most room is %s",
                         format_size(choice->candidates[choice->count - 1].room_bytes).text);
    if (choice->unreached)
        return error_copy(choice->unreached);
    if (*choice->visible->failure)
        return error_new(STATUS_NOT_FOUND, "cannot tell which GPUs that is: %s",
                         choice->visible->failure);
    if (choice->count == 0)
        return error_new(STATUS_NOT_FOUND, "it hides every GPU that meets the conditions");
    return error_new(STATUS_NOT_FOUND, "%zu of the visible devices could hold it, however empty",
                     best.large_enough);
}

static gpupool_error *choose(struct choice *choice, gpupool_lease **out)
{
    struct formatted size = format_size(choice->lease.reserve_bytes);
    for (size_t i = 0; i < choice->count; i++) {
        const struct candidate *tightest = &choice->candidates[i];
        if (tightest->room_bytes >= choice->lease.reserve_bytes &&
            count_in_group(choice, tightest->group).with_room >= choice->options->count &&
            try_group(choice, tightest->group, out))
            return NULL;
    }
    gpupool_error *error = explain(choice);
    if (choice->hidden_count)
        error = error_wrap(error, "with CUDA_VISIBLE_DEVICES=\"%s\"", choice->visible->setting);
    if (choice->options->count == 1)
        return error_wrap(error, "cannot reserve %s", size.text);
    return error_wrap(error, "cannot reserve %s on each of %zu devices", size.text,
                      choice->options->count);
}

gpupool_error *reserve_visible(const struct visible_gpus *visible, gpupool_client *client,
                               uint64_t size_bytes, const gpupool_fit_options *options,
                               const gpupool_lease_options *lease_options, gpupool_lease **out)
{
    INVARIANT(options->count > 0);
    struct choice choice = {
        .visible = visible, .client = client, .options = options, .lease = *lease_options};
    choice.lease.reserve_bytes = size_bytes;
    choice.lease.tenant = options->tenant;
    gpupool_fit_options any_one = *options;
    any_one.count = 1;

    gpupool_error *error = NULL;
    if (visible->setting)
        error = gpupool_list_fits(client, 0, &any_one, note_candidate, &choice);
    /* The library can choose by itself only if no GPU is hidden. A server that did not answer may
     * have hidden ones. */
    if (!error && (choice.hidden_count || choice.unreached))
        error = choose(&choice, out);
    else if (!error)
        error = gpupool_reserve(client, size_bytes, options, lease_options, out);
    error_free(choice.unreached);
    error_free(choice.refusal);
    free(choice.candidates);
    return error;
}
