#include "server/core/guest_list.h"

#include <stdlib.h>
#include <string.h>

static int compare_tokens(const struct lease_token *a, const struct lease_token *b)
{
    if (a->guest_id != b->guest_id)
        return compare_u64(a->guest_id, b->guest_id);
    return compare_u64(a->device_index, b->device_index);
}

TREE_DEFINE(lease_tokens, lease_token, in_list, compare_tokens)

uint64_t guest_id_of(const uint8_t hash[TOKEN_HASH_BYTES])
{
    uint64_t id;
    memcpy(&id, hash, sizeof id);
    return id | 1;
}

static struct lease_token *first_of(struct guest_list *list, uint64_t guest_id)
{
    struct lease_token *token =
        RB_NFIND(lease_tokens, &list->tokens, &(struct lease_token){.guest_id = guest_id});
    return token && token->guest_id == guest_id ? token : NULL;
}

static gpupool_error *insert(struct guest_list *list, struct lease_token *token)
{
    const struct lease_token *other = first_of(list, token->guest_id);
    if (other && (other->tenant != token->tenant ||
                  memcmp(other->hash, token->hash, sizeof token->hash) != 0))
        return error_new(STATUS_WRONG_STATE, "the token is in use for lease %" PRIu64 " of \"%s\"",
                         other->lease_id, other->tenant->name);
    other = RB_INSERT(lease_tokens, &list->tokens, token);
    if (other)
        return error_new(STATUS_WRONG_STATE,
                         "the token is in use for lease %" PRIu64 " on the same device",
                         other->lease_id);
    return NULL;
}

gpupool_error *guest_list_add(struct guest_list *list, const struct lease_token *model,
                              struct lease_token **out)
{
    struct lease_token *token = malloc(sizeof *token);
    if (!token)
        return error_no_memory();
    *token = *model;
    pthread_mutex_lock(&list->lock);
    gpupool_error *error = insert(list, token);
    pthread_mutex_unlock(&list->lock);
    if (error)
        free(token);
    else
        *out = token;
    return error;
}

void guest_list_remove(struct guest_list *list, struct lease_token *token)
{
    pthread_mutex_lock(&list->lock);
    RB_REMOVE(lease_tokens, &list->tokens, token);
    list->removal_count++;
    pthread_mutex_unlock(&list->lock);
    free(token);
}

struct tenant *guest_list_identify(struct guest_list *list, const uint8_t hash[TOKEN_HASH_BYTES],
                                   struct guest *out)
{
    struct tenant *tenant = NULL;
    *out = (struct guest){0};
    pthread_mutex_lock(&list->lock);
    struct lease_token *token = first_of(list, guest_id_of(hash));
    while (token && memcmp(token->hash, hash, sizeof token->hash) == 0) {
        tenant = token->tenant;
        out->id = token->guest_id;
        out->devices |= UINT64_C(1) << token->device_index;
        token = RB_NEXT(lease_tokens, NULL, token);
    }
    pthread_mutex_unlock(&list->lock);
    return tenant;
}

uint64_t guest_list_lease_id(struct guest_list *list, uint64_t guest_id, uint32_t device_index)
{
    struct lease_token key = {.guest_id = guest_id, .device_index = device_index};
    pthread_mutex_lock(&list->lock);
    const struct lease_token *token = RB_FIND(lease_tokens, &list->tokens, &key);
    uint64_t lease_id = token ? token->lease_id : 0;
    pthread_mutex_unlock(&list->lock);
    return lease_id;
}
