#include "common/dns.h"

#include <netdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "common/signals.h"
#include "common/threads.h"

/* A look-up that has taken longer may never end, so later callers start another. */
#define MOST_SHARED_AGE (30 * SECOND)

struct dns_lookup {
    struct address name;
    struct dns_result result;
    _Atomic bool is_done;
    _Atomic unsigned references;
    uint64_t started_at;
    LIST_ENTRY(dns_lookup) in_running;
};

static LIST_HEAD(, dns_lookup) running;
static pthread_mutex_t running_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t one_is_done;

static void init_one_is_done(void)
{
    condition_init(&one_is_done);
}

static gpupool_error *copy_addresses(struct dns_lookup *lookup, const struct addrinfo *list)
{
    struct dns_result *result = &lookup->result;
    size_t most = 1;
    for (const struct addrinfo *item = list; item; item = item->ai_next)
        most++;
    result->addresses = calloc(most, sizeof *result->addresses);
    if (!result->addresses)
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
    struct dns_lookup *lookup = argument;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *list = NULL;
    pthread_setname_np(pthread_self(), "gpupool-lookup");
    int code = getaddrinfo(lookup->name.host, NULL, &hints, &list);
    if (code == 0) {
        lookup->result.error = copy_addresses(lookup, list);
        freeaddrinfo(list);
    } else {
        lookup->result.is_final = code == EAI_NONAME || code == EAI_NODATA;
        lookup->result.error =
            error_new(STATUS_UNAVAILABLE, DNS_FAILED " (%s)", gai_strerror(code));
    }
    pthread_mutex_lock(&running_lock);
    LIST_REMOVE(lookup, in_running);
    lookup->is_done = true;
    pthread_cond_broadcast(&one_is_done);
    pthread_mutex_unlock(&running_lock);
    dns_release(lookup);
    return NULL;
}

static gpupool_error *start_thread(const struct address *name, struct dns_lookup **out)
{
    INVARIANT(holds_mutex(&running_lock));
    struct dns_lookup *lookup = calloc(1, sizeof *lookup);
    if (!lookup)
        return error_no_memory();
    lookup->name = *name;
    lookup->references = 2; /* The caller's and the thread's. */
    lookup->started_at = monotonic_ns();
    pthread_t thread;
    sigset_t previous = signals_block_all();
    bool has_started = pthread_create(&thread, NULL, look_up, lookup) == 0;
    signals_restore(&previous);
    if (!has_started) {
        free(lookup);
        return error_no_thread();
    }
    pthread_detach(thread);
    LIST_INSERT_HEAD(&running, lookup, in_running);
    *out = lookup;
    return NULL;
}

gpupool_error *dns_start(const struct address *name, struct dns_lookup **out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_one_is_done);
    gpupool_error *error = NULL;
    pthread_mutex_lock(&running_lock);
    struct dns_lookup *newest = LIST_FIRST(&running);
    while (newest && strcmp(newest->name.text, name->text) != 0)
        newest = LIST_NEXT(newest, in_running);
    if (newest && monotonic_ns() < newest->started_at + MOST_SHARED_AGE) {
        newest->references++;
        *out = newest;
    } else {
        error = start_thread(name, out);
    }
    pthread_mutex_unlock(&running_lock);
    return error;
}

const struct dns_result *dns_poll(const struct dns_lookup *lookup)
{
    return lookup->is_done ? &lookup->result : NULL;
}

const struct dns_result *dns_wait(const struct dns_lookup *lookup, uint64_t deadline)
{
    pthread_mutex_lock(&running_lock);
    while (!lookup->is_done && monotonic_ns() < deadline)
        condition_wait(&one_is_done, &running_lock, deadline);
    pthread_mutex_unlock(&running_lock);
    return dns_poll(lookup);
}

void dns_release(struct dns_lookup *lookup)
{
    if (!lookup || --lookup->references > 0)
        return;
    INVARIANT(lookup->is_done);
    error_free(lookup->result.error);
    free(lookup->result.addresses);
    free(lookup);
}
