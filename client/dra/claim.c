#include "client/dra/claim.h"

#include "client/cli/support/strings.h"
#include "client/dra/json_path.h"
#include "common/limits.h"
#include "common/text.h"

/* A field may be added within a version, since a reader passes over those that it does not know. */
enum { VERSION = 1 };

gpupool_error *claim_name_set(struct claim_name *out, const char *uid, const char *name_space,
                              const char *name)
{
    if (!is_uid(uid))
        return error_new(STATUS_INVALID_ARGUMENT, "the claim's UID is not a UUID in lower case");
    if (!is_dns_label(name_space) || !is_dns_subdomain(name))
        return error_new(STATUS_INVALID_ARGUMENT, "the claim's namespace or name is no DNS name");
    text_copy(out->uid, sizeof out->uid, uid);
    text_copy(out->name_space, sizeof out->name_space, name_space);
    text_copy(out->name, sizeof out->name, name);
    return NULL;
}

struct share *claim_share(struct claim *claim, const char *uuid)
{
    for (size_t i = 0; i < claim->share_count; i++)
        if (strcmp(claim->shares[i].uuid, uuid) == 0)
            return &claim->shares[i];
    return NULL;
}

gpupool_error *claim_add(struct claim *claim, const char *uuid, uint64_t bytes)
{
    struct share *share = claim_share(claim, uuid);
    if (!share) {
        if (claim->share_count == MAX_RESULTS)
            return error_new(STATUS_INVALID_ARGUMENT, "the claim has too many devices");
        share = &claim->shares[claim->share_count++];
        text_copy(share->uuid, sizeof share->uuid, uuid);
    }
    if (bytes > MAX_SIZE_BYTES - share->bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "the claim is too large");
    share->bytes += bytes;
    return NULL;
}

bool is_gpu(const char *uuid)
{
    return strncmp(uuid, "GPU-", strlen("GPU-")) == 0 || strncmp(uuid, "MIG-", strlen("MIG-")) == 0;
}

char *claim_encode(const struct claim *claim)
{
    json_t *shares = json_array();
    for (size_t i = 0; i < claim->share_count; i++)
        json_array_append_new(shares, json_pack("{ss sI}", "device", claim->shares[i].uuid, "bytes",
                                                (json_int_t)claim->shares[i].bytes));
    json_t *state =
        json_pack("{si ss ss ss ss ss so}", "version", VERSION, "uid", claim->id.uid, "namespace",
                  claim->id.name_space, "name", claim->id.name, "namespace_uid",
                  claim->namespace_uid, "token", claim->token, "shares", shares);
    char *text = or_exit(json_dumps(state, JSON_INDENT(2)));
    json_decref(state);
    return text;
}

static gpupool_error *bad_field(const char *name)
{
    return error_new(STATUS_INVALID_ARGUMENT, "it has no valid \"%s\"", name);
}

static gpupool_error *decode_shares(const json_t *shares, struct claim *out)
{
    const json_t *share;
    size_t i;
    json_array_foreach (shares, i, share) {
        const char *uuid = json_text_at(share, "device");
        json_int_t bytes = json_integer_value(json_at(share, "bytes"));
        if (!uuid || strlen(uuid) >= UUID_BYTES || !is_dns_label(device_label(uuid).text))
            return bad_field("device");
        if (bytes <= 0)
            return bad_field("bytes");
        TRY(claim_add(out, uuid, (uint64_t)bytes));
    }
    return out->share_count ? NULL : bad_field("shares");
}

static gpupool_error *decode(const json_t *state, struct claim *out)
{
    const char *namespace_uid = json_text_at(state, "namespace_uid");
    const char *token = json_text_at(state, "token");
    if (json_integer_value(json_at(state, "version")) != VERSION)
        return error_new(STATUS_INVALID_ARGUMENT, "it is not of version %d", VERSION);
    TRY(claim_name_set(&out->id, json_text_at(state, "uid"), json_text_at(state, "namespace"),
                       json_text_at(state, "name")));
    if (!is_uid(namespace_uid))
        return bad_field("namespace_uid");
    if (!token || !*token || strlen(token) >= sizeof out->token)
        return bad_field("token");
    text_copy(out->namespace_uid, sizeof out->namespace_uid, namespace_uid);
    text_copy(out->token, sizeof out->token, token);
    return decode_shares(json_at(state, "shares"), out);
}

gpupool_error *claim_decode(const char *text, struct claim *out)
{
    /* The parser's own message could quote the token. */
    json_t *state = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
    if (!state)
        return error_new(STATUS_INVALID_ARGUMENT, "it is not JSON");
    memset(out, 0, sizeof *out);
    gpupool_error *error = decode(state, out);
    json_decref(state);
    return error;
}
