#include "client/dra/prepare.h"

#include "client/cli/support/new_token.h"
#include "client/cli/support/or_exit.h"
#include "client/dra/claim_files.h"
#include "common/text.h"

static gpupool_error *fetch(const struct options *options, struct api_server *api,
                            struct claim *claim, struct allocation *out)
{
    const struct claim_name *id = &claim->id;
    json_t *object = NULL;
    /* A namespace outlasts its claims, so one that is read before a claim is that claim's or gone.
     */
    TRY(api_get_uid(api, "namespaces", id->name_space, claim->namespace_uid));
    TRY(api_get_claim(api, id->name_space, id->name, id->uid, &object));
    gpupool_error *error = allocation_read(options, object, out);
    json_decref(object);
    return error;
}

static gpupool_error *add_shares(struct node *node, struct claim *claim, struct prepared *prepared)
{
    TRY(devices_read(node->client, &node->devices));
    for (size_t i = 0; i < prepared->allocation.count; i++) {
        const struct result *result = &prepared->allocation.results[i];
        const struct device *device = NULL;
        TRY(node_find_device(node, result->device, &device));
        text_copy(prepared->uuids[i], UUID_BYTES, device->properties.uuid);
        TRY(claim_add(claim, device->properties.uuid, result->bytes));
    }
    return NULL;
}

static bool has_same_shares(struct claim *known, const struct claim *wanted)
{
    for (size_t i = 0; i < wanted->share_count; i++) {
        const struct share *share = claim_share(known, wanted->shares[i].uuid);
        if (!share || share->bytes != wanted->shares[i].bytes)
            return false;
    }
    return known->share_count == wanted->share_count;
}

/* Adopting its leases anew shows that the daemon still has them, or else takes them again. */
static gpupool_error *prepare_again(struct node *node, struct claim *claim)
{
    claim->prepared_at = monotonic_ns();
    for (size_t i = 0; i < claim->share_count; i++) {
        if (claim->shares[i].lease)
            TRY(gpupool_lease_detach(claim->shares[i].lease));
        claim->shares[i].lease = NULL;
    }
    gpupool_error *error = node_hold_claim(node, claim);
    if (error)
        node->needs_audit = true;
    return error;
}

static gpupool_error *prepare_anew(struct node *node, const struct claim *wanted)
{
    struct token token;
    TRY(token_make(&token));
    struct claim *claim = or_exit(malloc(sizeof *claim));
    *claim = *wanted;
    claim->prepared_at = monotonic_ns();
    text_copy(claim->token, sizeof claim->token, token.text);
    node_add_claim(node, claim);
    gpupool_error *error = claim_files_store(node->options, claim);
    if (!error)
        error = node_hold_claim(node, claim);
    if (error)
        error_free(node_free_claim(node, wanted->id.uid));
    return error;
}

static gpupool_error *prepare_locked(struct node *node, struct claim *wanted, struct prepared *out)
{
    TRY(add_shares(node, wanted, out));
    struct claim *known = node_find_claim(node, wanted->id.uid);
    if (known && has_same_shares(known, wanted))
        return prepare_again(node, known);
    /* It was allocated anew, and the kubelet never said that the old allocation was over. */
    if (known)
        TRY(node_free_claim(node, wanted->id.uid));
    return prepare_anew(node, wanted);
}

gpupool_error *prepare_claim(struct node *node, struct api_server *api, const struct claim_name *id,
                             struct prepared *out)
{
    struct claim wanted = {.id = *id};
    TRY(fetch(node->options, api, &wanted, &out->allocation));
    pthread_mutex_lock(&node->lock);
    gpupool_error *error = prepare_locked(node, &wanted, out);
    pthread_mutex_unlock(&node->lock);
    return error;
}

gpupool_error *unprepare_claim(struct node *node, const char *uid)
{
    /* No such claim can have been prepared. */
    if (!is_uid(uid))
        return NULL;
    pthread_mutex_lock(&node->lock);
    gpupool_error *error = node_free_claim(node, uid);
    pthread_mutex_unlock(&node->lock);
    return error;
}
