/* Listing the devices that have room for a request. */
#include <stdlib.h>

#include "client/src/api/enter.h"
#include "client/src/base/decode.h"
#include "client/src/fleet/fits.h"
#include "client/src/fleet/ordinals.h"
#include "client/src/fleet/server_view.h"

struct fit_visitor {
    int (*visit)(const gpupool_fit_info *, void *);
    void *context;
    bool has_stopped;
};

/* Without a fit, the answer is an error. */
static gpupool_error *visit_one(struct fit_visitor *visitor, const struct answer *answer,
                                const struct fit *fit)
{
    if (visitor->has_stopped)
        return NULL;
    gpupool_server_info *server = NULL;
    TRY(view_server(answer, &server));
    gpupool_fit_info info = {.struct_size = sizeof info, .server = server};
    if (fit) {
        info.device = server->devices[fit->position];
        info.room_bytes = fit->room_bytes;
    }
    visitor->has_stopped = visitor->visit(&info, visitor->context) != 0;
    free(server);
    return NULL;
}

static gpupool_error *visit_fits(const struct fits *fits, struct fit_visitor visitor)
{
    const gpupool_fit_options *options = &fits->request->options;
    bool are_enough = fits_count(fits, NULL, VERDICT_FITS) >= options->count;
    bool have_all_answered = true;
    for (const struct fit *fit = fits->list; are_enough && fit < fits->list + fits->count; fit++)
        if (fit->verdict == VERDICT_FITS &&
            (!options->same_host || fits_count(fits, fit->answer, VERDICT_FITS) >= options->count))
            TRY(visit_one(&visitor, fit->answer, fit));
    for (size_t i = 0; i < fits->fanout->count; i++) {
        if (fits->fanout->answers[i].error) {
            have_all_answered = false;
            TRY(visit_one(&visitor, &fits->fanout->answers[i], NULL));
        }
    }
    if (have_all_answered)
        return fits_check_named_device(fits);
    return NULL;
}

gpupool_error *gpupool_list_fits(gpupool_client *client, uint64_t size_bytes,
                                 const gpupool_fit_options *options,
                                 int (*visit)(const gpupool_fit_info *, void *), void *context)
{
    ENTER(client, visit);
    struct fit_request request;
    TRY(fit_request_read(size_bytes, options, &request));
    struct fanout fanout;
    struct fits fits = {0};
    gpupool_error *error = ordinals_list_devices(
        client, (struct fanout_filter){fit_request_includes, &request, .skips_dns = false},
        VIEW_HOLDERS, &fanout);
    if (!error)
        error = fits_judge(client, &request, &fanout, &fits);
    if (!error)
        error = visit_fits(&fits, (struct fit_visitor){visit, context, false});
    free(fits.list);
    fanout_destroy(&fanout);
    return error;
}
