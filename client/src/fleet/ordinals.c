#include "client/src/fleet/ordinals.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "client/src/base/decode.h"
#include "client/src/base/parents.h"
#include "client/src/fleet/dns_names.h"
#include "client/src/fleet/moved.h"
#include "common/text.h"
#include "common/units.h"

/* Before the names are looked up again for a job's daemon. */
#define LOOKUP_PAUSE (100 * MILLISECOND)

/* A node that comes back at a new address without its state keeps its ordinals all the same. */
static bool has_moved(const struct server *from, const struct server *to)
{
    return from->has_left && from->dns_name == to->dns_name && LIST_EMPTY(&from->leases);
}

/* The ordinal of a server's device, or the count if it has none. A device that had no UUID, like
 * a placeholder, passes its ordinal on to whatever now has its index. */
static size_t ordinal_of(const gpupool_client *client, const struct server *server,
                         const char *uuid, uint32_t index)
{
    size_t reusable = client->device_count;
    for (size_t i = 0; i < client->device_count; i++) {
        const gpupool_device_properties *known = &client->devices[i].properties;
        const struct server *owner = client->devices[i].server;
        if (owner != server && !has_moved(owner, server))
            continue;
        bool is_same = *uuid && strncmp(known->uuid, uuid, sizeof known->uuid - 1) == 0;
        if (is_same && owner == server)
            return i;
        if (is_same || (owner == server && !known->uuid[0] && known->index == index))
            reusable = i;
    }
    return reusable;
}

static gpupool_error *make_room(gpupool_client *client, size_t more)
{
    struct known_device *devices =
        reallocarray(client->devices, client->device_count + more + 1, sizeof *devices);
    if (!devices)
        return error_no_memory();
    client->devices = devices;
    return NULL;
}

/* Gives a placeholder to each server, before that entry, that was given by address and has no
 * ordinal. A name's addresses get none, or every node that never came up would keep one. */
static void add_placeholders(gpupool_client *client, size_t entry, size_t *next_server)
{
    for (; *next_server < client->server_count; ++*next_server) {
        struct server *server = client->servers[*next_server];
        if (server->dns_name || server->entry >= entry)
            return;
        if (server->has_ordinal)
            continue;
        struct known_device *device = &client->devices[client->device_count++];
        *device = (struct known_device){.server = server, .is_placeholder = true};
        text_copy(device->properties.server, sizeof device->properties.server,
                  server->address->text);
        server->has_ordinal = true;
    }
}

static void learn(gpupool_client *client, const struct answer *answer)
{
    struct server *server = answer->server;
    error_free(server->last_error);
    server->last_error = NULL;
    if (answer->error) {
        server->last_error = error_copy(answer->error);
        return;
    }
    for (size_t i = 0; i < answer->reply->n_devices; i++) {
        const PbDeviceProperties *properties = answer->reply->devices[i]->properties;
        size_t ordinal = ordinal_of(client, server, properties->uuid, properties->index);
        if (ordinal == client->device_count)
            client->device_count++;
        client->devices[ordinal] = (struct known_device){.server = server};
        decode_properties(server, properties, &client->devices[ordinal].properties);
        answer->ordinals[i] = ordinal;
    }
    server_note_daemon(server, answer->reply->instance_id, answer->reply->has_vault);
    server->has_answered = true;
    server->has_ordinal = true;
}

/* Of a daemon's addresses, the ordinals go to one that was given, or else to one that has some. */
static int rank_for_ordinals(const struct server *server)
{
    if (!server->dns_name)
        return 2;
    return server->has_ordinal ? 1 : 0;
}

/* An address that was given is always listed, even if it is a duplicate. */
static bool is_left_out(const struct fanout *fanout, const struct answer *answer)
{
    return !answer->error && answer->server->dns_name &&
           fanout_is_duplicate(fanout, answer, rank_for_ordinals);
}

static gpupool_error *learn_all(gpupool_client *client, struct fanout *fanout)
{
    INVARIANT(client_is_locked(client));
    moved_follow(fanout);
    size_t most_new = client->server_count, next_server = 0;
    for (size_t i = fanout->count; i-- > 0;) {
        if (is_left_out(fanout, &fanout->answers[i]))
            fanout_drop(fanout, i);
        else if (!fanout->answers[i].error)
            most_new += fanout->answers[i].reply->n_devices;
    }
    TRY(make_room(client, most_new));
    for (size_t i = 0; i < fanout->count; i++) {
        add_placeholders(client, fanout->answers[i].entry, &next_server);
        if (fanout->answers[i].server)
            learn(client, &fanout->answers[i]);
    }
    add_placeholders(client, SIZE_MAX, &next_server);
    return NULL;
}

/* Checks the reply, and makes room for its devices' ordinals. */
static gpupool_error *prepare_answer(struct answer *answer)
{
    if (!answer->reply->n_devices)
        return bad_reply(answer->server, "lists no device");
    for (size_t i = 0; i < answer->reply->n_devices; i++) {
        const PbDevice *device = answer->reply->devices[i];
        if (!device->properties || !device->stats || !device->extended || !device->cal)
            return bad_reply(answer->server, "has an incomplete device");
    }
    answer->ordinals = calloc(answer->reply->n_devices, sizeof *answer->ordinals);
    if (!answer->ordinals)
        return error_no_memory();
    return NULL;
}

static gpupool_error *list_once(gpupool_client *client, struct fanout_filter filter,
                                uint32_t holder_count, struct fanout *out)
{
    PbListDevicesRequest request = pb_list_devices_request();
    request.holder_count = holder_count;
    TRY(fanout_ask(client, filter, &UNARY(list_devices, &request, client->timeout), 1, out));
    for (struct answer *answer = out->answers; answer < out->answers + out->count; answer++)
        if (!answer->error)
            answer->error = prepare_answer(answer);
    client_lock(client);
    gpupool_error *error = learn_all(client, out);
    client_unlock(client);
    return error;
}

static size_t known_count(gpupool_client *client)
{
    client_lock(client);
    size_t count = client->device_count;
    client_unlock(client);
    return count;
}

static bool lacks_jobs_daemon(gpupool_client *client)
{
    client_lock(client);
    bool is_lacking = parents_lack_server(client);
    client_unlock(client);
    return is_lacking;
}

gpupool_error *ordinals_list_devices(gpupool_client *client, struct fanout_filter filter,
                                     uint32_t holder_count, struct fanout *out)
{
    /* A job's process may start while its daemon is between two addresses, and in no name. */
    bool may_wait = client->has_jobs_servers && client->dns_name_count && !filter.includes &&
                    known_count(client) == 0;
    uint64_t deadline = monotonic_ns() + client->timeout;
    for (;;) {
        TRY(list_once(client, filter, holder_count, out));
        if (!may_wait || monotonic_ns() + LOOKUP_PAUSE >= deadline || !lacks_jobs_daemon(client))
            return NULL;
        fanout_destroy(out);
        struct timespec pause = to_timespec(LOOKUP_PAUSE);
        nanosleep(&pause, NULL);
    }
}

static bool is_same_server(const struct server *server, const void *other)
{
    return server == other;
}

static gpupool_error *refresh(gpupool_client *client, struct fanout_filter filter)
{
    struct fanout fanout;
    gpupool_error *error = ordinals_list_devices(client, filter, 0, &fanout);
    fanout_destroy(&fanout);
    return error;
}

/* NULL if the client knows all that there are. */
static gpupool_error *why_devices_may_be_missing(const gpupool_client *client)
{
    INVARIANT(client_is_locked(client));
    for (size_t i = 0; i < client->server_count; i++) {
        const struct server *server = client->servers[i];
        if (!server->has_left && !server->has_answered && server->last_error)
            return error_copy(server->last_error);
    }
    for (size_t i = 0; i < client->dns_name_count; i++)
        TRY(dns_name_error(client, &client->dns_names[i]));
    return NULL;
}

gpupool_error *device_require(gpupool_client *client, size_t device)
{
    if (known_count(client) == 0)
        TRY(refresh(client, ALL_SERVERS));
    client_lock(client);
    size_t count = client->device_count;
    gpupool_error *error = NULL;
    if (count == 0)
        error = why_devices_may_be_missing(client);
    client_unlock(client);
    if (!error && device >= count)
        return error_new(STATUS_NOT_FOUND, "there is no such device; this client knows %zu", count);
    return error;
}

/* For a placeholder, it also gives its server's latest error. */
static gpupool_error *copy_known(gpupool_client *client, size_t device, struct known_device *out)
{
    gpupool_error *error = NULL;
    client_lock(client);
    INVARIANT(device < client->device_count);
    *out = client->devices[device];
    if (out->is_placeholder && out->server->last_error)
        error = error_copy(out->server->last_error);
    client_unlock(client);
    return error;
}

gpupool_error *device_look_up(gpupool_client *client, size_t device, struct known_device *out)
{
    bool is_first_asking = known_count(client) == 0;
    *out = (struct known_device){0};
    TRY(device_require(client, device));
    gpupool_error *error = copy_known(client, device, out);
    if (!out->is_placeholder || is_first_asking)
        return error;
    error_free(error);
    TRY(refresh(client, (struct fanout_filter){is_same_server, out->server, .skips_dns = true}));
    return copy_known(client, device, out);
}

struct device_name device_name_of(const struct known_device *device)
{
    struct device_name name = {.server = device->server};
    if (device->properties.uuid[0])
        text_copy(name.text, sizeof name.text, device->properties.uuid);
    else
        (void)snprintf(name.text, sizeof name.text, "%u", device->properties.index);
    return name;
}

gpupool_error *device_resolve(gpupool_client *client, size_t device, struct device_name *out)
{
    struct known_device known;
    TRY(device_look_up(client, device, &known));
    *out = device_name_of(&known);
    return NULL;
}

static gpupool_error *find_known(gpupool_client *client, const char *name, size_t *out)
{
    INVARIANT(client_is_locked(client));
    uint64_t index = UINT64_MAX;
    if (parse_u64(name, &index) && dns_names_count_servers(client) > 1)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "with several servers, name a device by its UUID");
    for (size_t i = client->device_count; i-- > 0;) {
        const struct known_device *device = &client->devices[i];
        if (!device->is_placeholder && !device->server->has_left &&
            (device->properties.index == index ||
             (*name && strcasecmp(device->properties.uuid, name) == 0))) {
            *out = i;
            return NULL;
        }
    }
    TRY(why_devices_may_be_missing(client));
    return error_new(STATUS_NOT_FOUND, "there is no device \"%s\"", name);
}

gpupool_error *device_find(gpupool_client *client, const char *name, size_t *out)
{
    client_lock(client);
    gpupool_error *error = find_known(client, name, out);
    client_unlock(client);
    if (!error || error_is(error, STATUS_INVALID_ARGUMENT))
        return error;
    error_free(error);

    TRY(refresh(client, ALL_SERVERS));
    client_lock(client);
    error = find_known(client, name, out);
    client_unlock(client);
    return error;
}

gpupool_error *ordinals_count(gpupool_client *client, size_t *out)
{
    TRY(refresh(client, ALL_SERVERS));
    *out = known_count(client);
    return NULL;
}
