#include "server/trust/guest_list.h"

#include <stdlib.h>
#include <string.h>

struct listed_token {
    struct lease_token token;
    RB_ENTRY(listed_token) in_list;
};

static int compare_tokens(const struct listed_token *a, const struct listed_token *b)
{
    if (a->token.guest_id != b->token.guest_id)
        return compare_u64(a->token.guest_id, b->token.guest_id);
    return compare_u64(a->token.device_index, b->token.device_index);
}

TREE_DEFINE(listed_tokens, listed_token, in_list, compare_tokens)

static struct guest_list *list_of(struct token_store *store)
{
    return CONTAINER_OF(store, struct guest_list, store);
}

static struct listed_token *first_of(struct guest_list *list, uint64_t guest_id)
{
    struct listed_token *first =
        RB_NFIND(listed_tokens, &list->tokens, &(struct listed_token){.token.guest_id = guest_id});
    return first && first->token.guest_id == guest_id ? first : NULL;
}

static gpupool_error *insert(struct guest_list *list, struct listed_token *listed)
{
    const struct lease_token *token = &listed->token;
    const struct listed_token *other = first_of(list, token->guest_id);
    if (other && (other->token.tenant != token->tenant ||
                  memcmp(other->token.hash, token->hash, sizeof token->hash) != 0))
        return error_new(STATUS_WRONG_STATE, "the token is in use for lease %" PRIu64 " of \"%s\"",
                         other->token.lease_id, other->token.tenant->name);
    other = RB_INSERT(listed_tokens, &list->tokens, listed);
    if (other)
        return error_new(STATUS_WRONG_STATE,
                         "the token is in use for lease %" PRIu64 " on the same device",
                         other->token.lease_id);
    return NULL;
}

static gpupool_error *add_token(struct token_store *store, const struct lease_token *model,
                                struct lease_token **out)
{
    struct guest_list *list = list_of(store);
    struct listed_token *listed = malloc(sizeof *listed);
    if (!listed)
        return error_no_memory();
    *listed = (struct listed_token){.token = *model};
    pthread_mutex_lock(&list->lock);
    gpupool_error *error = insert(list, listed);
    pthread_mutex_unlock(&list->lock);
    if (error)
        free(listed);
    else
        *out = &listed->token;
    return error;
}

static void remove_token(struct token_store *store, struct lease_token *token)
{
    struct guest_list *list = list_of(store);
    struct listed_token *listed = CONTAINER_OF(token, struct listed_token, token);
    pthread_mutex_lock(&list->lock);
    RB_REMOVE(listed_tokens, &list->tokens, listed);
    list->removal_count++;
    pthread_mutex_unlock(&list->lock);
    free(listed);
}

static uint64_t find_lease_id(struct token_store *store, uint64_t guest_id, uint32_t device_index)
{
    struct guest_list *list = list_of(store);
    struct listed_token key = {.token = {.guest_id = guest_id, .device_index = device_index}};
    pthread_mutex_lock(&list->lock);
    const struct listed_token *found = RB_FIND(listed_tokens, &list->tokens, &key);
    uint64_t lease_id = found ? found->token.lease_id : 0;
    pthread_mutex_unlock(&list->lock);
    return lease_id;
}

void guest_list_init(struct guest_list *list)
{
    *list = (struct guest_list){.store = {add_token, remove_token, find_lease_id},
                                .lock = PTHREAD_MUTEX_INITIALIZER};
}

struct tenant *guest_list_identify(struct guest_list *list, const uint8_t hash[TOKEN_HASH_BYTES],
                                   struct guest *out)
{
    struct tenant *tenant = NULL;
    *out = (struct guest){0};
    pthread_mutex_lock(&list->lock);
    struct listed_token *listed = first_of(list, guest_id_of(hash));
    while (listed && memcmp(listed->token.hash, hash, TOKEN_HASH_BYTES) == 0) {
        tenant = listed->token.tenant;
        out->id = listed->token.guest_id;
        out->devices |= UINT64_C(1) << listed->token.device_index;
        listed = RB_NEXT(listed_tokens, NULL, listed);
    }
    pthread_mutex_unlock(&list->lock);
    return tenant;
}
