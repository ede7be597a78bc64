#include "client/src/lookup.h"

#include <netdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/signals.h"

struct lookup {
    struct address name;
    struct lookup_result result;
    _Atomic bool is_done;
    _Atomic unsigned references;
};

static gpupool_error *copy_addresses(struct lookup *lookup, const struct addrinfo *list)
{
    struct lookup_result *result = &lookup->result;
    size_t most = 1;
    for (const struct addrinfo *item = list; item; item = item->ai_next)
        most++;
    if (!(result->addresses = calloc(most, sizeof *result->addresses)))
        return error_no_memory();
    for (const struct addrinfo *item = list; item; item = item->ai_next) {
        char host[sizeof lookup->name.host];
        if (!getnameinfo(item->ai_addr, item->ai_addrlen, host, sizeof host, NULL, 0,
                         NI_NUMERICHOST))
            address_set_tcp(&result->addresses[result->count++], host, lookup->name.port);
    }
    result->is_final = true;
    return NULL;
}

static void *look_up(void *argument)
{
    struct lookup *lookup = argument;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *list = NULL;
    int code = getaddrinfo(lookup->name.host, NULL, &hints, &list);
    if (code == 0) {
        lookup->result.error = copy_addresses(lookup, list);
        freeaddrinfo(list);
    } else {
        lookup->result.is_final = code == EAI_NONAME || code == EAI_NODATA;
        lookup->result.error =
            error_new(STATUS_UNAVAILABLE, "cannot look the name up (%s)", gai_strerror(code));
    }
    lookup->is_done = true;
    lookup_release(lookup);
    return NULL;
}

gpupool_error *lookup_start(const struct address *name, struct lookup **out)
{
    struct lookup *lookup = calloc(1, sizeof *lookup);
    if (!lookup)
        return error_no_memory();
    lookup->name = *name;
    lookup->references = 2;
    pthread_t thread;
    sigset_t previous = signals_block_all();
    bool has_started = pthread_create(&thread, NULL, look_up, lookup) == 0;
    signals_restore(&previous);
    if (!has_started) {
        free(lookup);
        return error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot start a thread");
    }
    pthread_detach(thread);
    *out = lookup;
    return NULL;
}

const struct lookup_result *lookup_poll(const struct lookup *lookup)
{
    return lookup->is_done ? &lookup->result : NULL;
}

void lookup_release(struct lookup *lookup)
{
    if (!lookup || --lookup->references > 0)
        return;
    error_free(lookup->result.error);
    free(lookup->result.addresses);
    free(lookup);
}
