/* The clika_rt table: one client for the process, and one lease for each device that it uses. */
#include <gpupool/clika_rt.h>
#include <stdlib.h>

#include "client/src/api/enter.h"
#include "client/src/base/struct_size.h"
#include "client/src/calls/release_all.h"
#include "client/src/fleet/ordinals.h"
#include "common/counters.h"
#include "common/properties.h"

/* A server that is gone must not hold up the process's exit for long. */
#define EXIT_TIMEOUT SECOND

struct clika_rt_device_properties {
    gpupool_device_properties all;
};

/* It guards the making of the client, and the list of leases. It is taken before the client's. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static gpupool_client *_Atomic the_client;
/* By ordinal. A lost lease stays with the client, since its pointers may still be in use. */
static gpupool_lease **leases;
static size_t lease_count;

static clika_rt_error *exported(gpupool_error *error)
{
    return (clika_rt_error *)error;
}

/* A destructor runs after the program's own exit handlers, which may still use their memory. Other
 * threads may still be calling too, so the client is not destroyed. */
__attribute__((destructor)) static void release_at_exit(void)
{
    if (the_client && !rpc_is_forked())
        release_all_leases(the_client, min_u64(the_client->timeout, EXIT_TIMEOUT));
}

static gpupool_error *connect_once(void)
{
    TRY(rpc_enter());
    if (the_client)
        return NULL;
    pthread_mutex_lock(&lock);
    gpupool_client *client = NULL;
    gpupool_error *error = NULL;
    if (!the_client)
        error = gpupool_connect(NULL, NULL, &client);
    if (client)
        the_client = client;
    pthread_mutex_unlock(&lock);
    return error;
}

/* Like TRY, for a slot of the table: it makes sure that there is a client. */
#define TRY_CONNECT() \
    do { \
        gpupool_error *connect_error = connect_once(); \
        if (connect_error) \
            return exported(connect_error); \
    } while (0)

/* A handle is the ordinal plus one, so that a zeroed one is refused. */
static size_t ordinal_of(clika_rt_device device)
{
    return (size_t)device - 1;
}

static gpupool_error *null_output(const char *slot)
{
    return error_new(STATUS_INVALID_ARGUMENT, "%s was given NULL for its result", slot);
}

static clika_rt_status rt_error_status(const clika_rt_error *error)
{
    return gpupool_error_status((const gpupool_error *)error);
}

static const char *rt_error_message(const clika_rt_error *error)
{
    return gpupool_error_message((const gpupool_error *)error);
}

static void rt_error_free(clika_rt_error *error)
{
    gpupool_error_free((gpupool_error *)error);
}

static clika_rt_error *rt_device_count(size_t *out)
{
    TRY_CONNECT();
    return exported(gpupool_device_count(the_client, out));
}

static gpupool_error *device_at(size_t ordinal, clika_rt_device *out)
{
    if (!out)
        return null_output("device_at");
    TRY(device_require(the_client, ordinal));
    *out = (clika_rt_device)ordinal + 1;
    return NULL;
}

static clika_rt_error *rt_device_at(size_t ordinal, clika_rt_device *out)
{
    TRY_CONNECT();
    return exported(device_at(ordinal, out));
}

static gpupool_error *get_properties(size_t ordinal, clika_rt_device_properties **out)
{
    if (!out)
        return null_output("get_device_properties");
    gpupool_device_properties all = {.struct_size = sizeof all};
    TRY(gpupool_get_device_properties(the_client, ordinal, &all));
    clika_rt_device_properties *properties = malloc(sizeof *properties);
    if (!properties)
        return error_no_memory();
    properties->all = all;
    *out = properties;
    return NULL;
}

static clika_rt_error *rt_get_device_properties(clika_rt_device device,
                                                clika_rt_device_properties **out)
{
    TRY_CONNECT();
    return exported(get_properties(ordinal_of(device), out));
}

static gpupool_lease *current_lease(size_t ordinal)
{
    pthread_mutex_lock(&lock);
    gpupool_lease *lease = ordinal < lease_count ? leases[ordinal] : NULL;
    pthread_mutex_unlock(&lock);
    return lease;
}

static gpupool_error *make_room_for_lease(size_t ordinal)
{
    INVARIANT(holds_mutex(&lock));
    if (ordinal < lease_count)
        return NULL;
    gpupool_lease **grown = reallocarray(leases, ordinal + 1, sizeof(void *));
    if (!grown)
        return error_no_memory();
    leases = grown;
    while (lease_count <= ordinal)
        leases[lease_count++] = NULL;
    return NULL;
}

/* Takes a lease in place of `stale`, unless another thread is quicker. No lock is held meanwhile,
 * so a hung server holds up no other device. */
static gpupool_error *replace_lease(size_t ordinal, const gpupool_lease *stale)
{
    INVARIANT(!holds_mutex(&lock));
    gpupool_lease *fresh = NULL;
    TRY(gpupool_lease_acquire(the_client, ordinal, NULL, &fresh));
    pthread_mutex_lock(&lock);
    gpupool_error *error = make_room_for_lease(ordinal);
    if (!error && leases[ordinal] == stale) {
        leases[ordinal] = fresh;
        fresh = NULL;
    }
    pthread_mutex_unlock(&lock);
    error_free(gpupool_lease_release(fresh));
    return error;
}

/* One of the ways to come by a pointer, and its arguments. */
struct pointer_request {
    enum { POINTER_BY_BYTES, POINTER_BY_ARRAY, POINTER_BY_WRAP, POINTER_BY_HOLD } kind;
    const void *options;
    const char *label, *type;
    size_t element_size;
    size_t count; /* Of elements for an array, and else of bytes. */
    int descriptor;
    uint64_t allocation_id;
};

static gpupool_error *allocate_under(gpupool_lease *lease, const struct pointer_request *request,
                                     void **out)
{
    switch (request->kind) {
    case POINTER_BY_ARRAY:
        return gpupool_alloc_array(lease, request->label, request->type, request->element_size,
                                   request->count, NULL, out);
    case POINTER_BY_WRAP:
        return gpupool_wrap(lease, request->descriptor, request->count, request->options, out);
    case POINTER_BY_HOLD:
        return gpupool_hold(lease, request->allocation_id, request->options, out);
    default:
        return gpupool_alloc(lease, request->count, request->options, out);
    }
}

static gpupool_error *allocate(size_t ordinal, struct pointer_request request, void **out)
{
    if (!out)
        return null_output("allocate");
    gpupool_lease *lease = current_lease(ordinal);
    if (lease) {
        gpupool_error *error = allocate_under(lease, &request, out);
        if (!error_is(error, STATUS_LEASE_LOST))
            return error;
        error_free(error);
    }
    TRY(replace_lease(ordinal, lease));
    return allocate_under(current_lease(ordinal), &request, out);
}

static clika_rt_error *rt_allocate_with(clika_rt_device device, size_t size,
                                        const gpupool_alloc_options *options, void **out)
{
    TRY_CONNECT();
    return exported(allocate(ordinal_of(device),
                             (struct pointer_request){.options = options, .count = size}, out));
}

static clika_rt_error *rt_allocate(clika_rt_device device, size_t size, void **out)
{
    return rt_allocate_with(device, size, NULL, out);
}

static clika_rt_error *rt_allocate_tracked(clika_rt_device device, const char *label,
                                           const char *type, size_t scalar_size,
                                           size_t scalar_count, void **out)
{
    TRY_CONNECT();
    return exported(allocate(ordinal_of(device),
                             (struct pointer_request){.kind = POINTER_BY_ARRAY,
                                                      .label = label,
                                                      .type = type,
                                                      .element_size = scalar_size,
                                                      .count = scalar_count},
                             out));
}

static clika_rt_error *rt_wrap(clika_rt_device device, int descriptor, size_t size,
                               const gpupool_alloc_options *options, void **out)
{
    struct pointer_request request = {
        .kind = POINTER_BY_WRAP, .options = options, .count = size, .descriptor = descriptor};
    TRY_CONNECT();
    return exported(allocate(ordinal_of(device), request, out));
}

static clika_rt_error *rt_hold(clika_rt_device device, uint64_t allocation_id,
                               const gpupool_hold_options *options, void **out)
{
    struct pointer_request request = {
        .kind = POINTER_BY_HOLD, .options = options, .allocation_id = allocation_id};
    TRY_CONNECT();
    return exported(allocate(ordinal_of(device), request, out));
}

static clika_rt_error *rt_get_pointer_info(const void *pointer, gpupool_pointer_info *out)
{
    TRY_CONNECT();
    return exported(gpupool_get_pointer_info(the_client, pointer, out));
}

static clika_rt_error *rt_increment(const void *pointer)
{
    TRY_CONNECT();
    return exported(gpupool_increment(the_client, pointer));
}

static clika_rt_error *rt_decrement(const void *pointer)
{
    TRY_CONNECT();
    return exported(gpupool_decrement(the_client, pointer));
}

static size_t rt_count(const void *pointer)
{
    return gpupool_count(the_client, pointer);
}

static clika_rt_status rt_query_label(const void *pointer, char *buf, size_t *len)
{
    gpupool_error *error = connect_once();
    if (!error)
        error = gpupool_query_label(the_client, pointer, buf, len);
    clika_rt_status status = gpupool_error_status(error);
    error_free(error);
    return status;
}

static clika_rt_error *rt_print_memory_view(FILE *stream)
{
    TRY_CONNECT();
    return exported(gpupool_print_memory_view(the_client, stream));
}

static clika_rt_error *rt_empty_cache(clika_rt_device device)
{
    TRY_CONNECT();
    return exported(gpupool_trim(the_client, ordinal_of(device), NULL));
}

static clika_rt_error *rt_reset_peak_stats(clika_rt_device device)
{
    TRY_CONNECT();
    return exported(gpupool_reset_peak_stats(the_client, ordinal_of(device)));
}

static clika_rt_error *rt_deallocate(void *pointer)
{
    TRY_CONNECT();
    return exported(gpupool_free(the_client, pointer));
}

static clika_rt_error *rt_copy_to_device(void *target, const void *source, size_t size)
{
    TRY_CONNECT();
    return exported(gpupool_write(the_client, target, source, size));
}

static clika_rt_error *rt_copy_to_host(void *target, const void *source, size_t size)
{
    TRY_CONNECT();
    return exported(gpupool_read(the_client, target, source, size));
}

static clika_rt_error *rt_copy_to_device_async(const gpupool_piece *pieces, size_t count,
                                               gpupool_transfer **out)
{
    TRY_CONNECT();
    return exported(gpupool_write_async(the_client, pieces, count, out));
}

static clika_rt_error *rt_copy_to_host_async(const gpupool_piece *pieces, size_t count,
                                             gpupool_transfer **out)
{
    TRY_CONNECT();
    return exported(gpupool_read_async(the_client, pieces, count, out));
}

static clika_rt_error *rt_transfer_descriptor(gpupool_transfer *transfer, int *out)
{
    return exported(gpupool_transfer_descriptor(transfer, out));
}

static clika_rt_error *rt_transfer_finish(gpupool_transfer *transfer)
{
    return exported(gpupool_transfer_finish(transfer));
}

static clika_rt_error *rt_copy_device_to_device(void *target, const void *source, size_t size)
{
    TRY_CONNECT();
    return exported(gpupool_copy(the_client, target, source, size));
}

static clika_rt_error *rt_fill(void *target, uint8_t value, size_t size)
{
    TRY_CONNECT();
    return exported(gpupool_fill(the_client, target, value, size));
}

/* Passes on the error of the call that filled `from`, or else gives its first 13 counters. */
static gpupool_error *narrow(gpupool_error *error, const gpupool_memory_stats *from,
                             clika_rt_memory_stats *to)
{
    if (error)
        return error;
    if (!to)
        return null_output("memory_stats");
    CLIKA_COUNTERS(COUNTER_COPY)
    return NULL;
}

static clika_rt_error *rt_memory_stats(clika_rt_device device, clika_rt_memory_stats *out)
{
    gpupool_memory_stats all = {.struct_size = sizeof all};
    TRY_CONNECT();
    return exported(
        narrow(gpupool_get_memory_stats(the_client, ordinal_of(device), &all), &all, out));
}

static clika_rt_error *rt_watch_open(clika_rt_device device, uint64_t min_interval_ms,
                                     gpupool_watch **out)
{
    TRY_CONNECT();
    return exported(gpupool_watch_open(the_client, ordinal_of(device), min_interval_ms, out));
}

static clika_rt_error *rt_watch_next(gpupool_watch *watch, uint64_t timeout_ms,
                                     clika_rt_memory_stats *out)
{
    gpupool_memory_stats all = {.struct_size = sizeof all};
    return exported(narrow(gpupool_watch_next(watch, timeout_ms, &all), &all, out));
}

static void rt_properties_free(clika_rt_device_properties *p)
{
    free(p);
}

static clika_rt_status give_string(const char *text, char *buf, size_t *len)
{
    if (!text || !len)
        return CLIKA_RT_INVALID_ARGUMENT;
    if (!write_string(text, buf, len))
        return CLIKA_RT_BUFFER_TOO_SMALL;
    return CLIKA_RT_OK;
}

#define TEXT_GETTER(name, bytes) \
    static clika_rt_status get_##name(const clika_rt_device_properties *p, char *buf, size_t *len) \
    { \
        return give_string(p ? p->all.name : NULL, buf, len); \
    }
#define NUMBER_GETTER(name, type) \
    static type get_##name(const clika_rt_device_properties *p) \
    { \
        return p ? (type)p->all.name : 0; \
    }
#define FLAG_GETTER(name) NUMBER_GETTER(name, uint8_t)

TEXT_PROPERTIES(TEXT_GETTER)
TEXT_GETTER(server, 0)
NUMBER_PROPERTIES(NUMBER_GETTER)
NUMBER_GETTER(kind, clika_rt_device_kind)
FLAG_PROPERTIES(FLAG_GETTER)

#define PROPERTY_SLOT(name, ...) .device_properties_##name = get_##name,

/* clang-format off */
static const clika_rt_api table = {
    .error_status = rt_error_status,
    .error_message = rt_error_message,
    .error_free = rt_error_free,
    .device_count = rt_device_count,
    .device_at = rt_device_at,
    .get_device_properties = rt_get_device_properties,
    .allocate = rt_allocate,
    .deallocate = rt_deallocate,
    .copy_to_device = rt_copy_to_device,
    .copy_to_host = rt_copy_to_host,
    .memory_stats = rt_memory_stats,
    .copy_device_to_device = rt_copy_device_to_device,
    .fill = rt_fill,
    .empty_cache = rt_empty_cache,
    .reset_peak_stats = rt_reset_peak_stats,
    .allocate_tracked = rt_allocate_tracked,
    .increment = rt_increment,
    .decrement = rt_decrement,
    .count = rt_count,
    .query_label = rt_query_label,
    .print_memory_view = rt_print_memory_view,
    .allocate_with = rt_allocate_with,
    .watch_open = rt_watch_open,
    .watch_next = rt_watch_next,
    .watch_close = gpupool_watch_close,
    .wrap = rt_wrap,
    .hold = rt_hold,
    .get_pointer_info = rt_get_pointer_info,
    .copy_to_device_async = rt_copy_to_device_async,
    .copy_to_host_async = rt_copy_to_host_async,
    .transfer_wait = gpupool_transfer_wait,
    .transfer_descriptor = rt_transfer_descriptor,
    .transfer_cancel = gpupool_transfer_cancel,
    .transfer_finish = rt_transfer_finish,
    .device_properties_free = rt_properties_free,
    .device_properties_kind = get_kind,
    .device_properties_server = get_server,
    TEXT_PROPERTIES(PROPERTY_SLOT)
    NUMBER_PROPERTIES(PROPERTY_SLOT)
    FLAG_PROPERTIES(PROPERTY_SLOT)
};
/* clang-format on */

const clika_rt_api *gpupool_clika_rt_api(uint32_t version)
{
    return version <= CLIKA_RT_API_VERSION ? &table : NULL;
}
