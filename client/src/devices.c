/* Device ordinals and properties. */
#include <stdlib.h>
#include <strings.h>

#include "client/src/decode.h"
#include "client/src/servers.h"
#include "client/src/survey.h"
#include "common/text.h"
#include "common/units.h"

/* A node that comes back at a new address, as a pod does, keeps its ordinals. */
static bool has_moved(const struct server *from, const struct server *to)
{
    return from->has_left && from->name == to->name && LIST_EMPTY(&from->leases);
}

/* The ordinal of a server's device, or the count if it has none. A device that had no UUID, like
 * a placeholder, passes its ordinal on to whatever now has its index. */
static size_t ordinal_of(const gpupool_client *client, const struct server *server,
                         const char *uuid, uint32_t index)
{
    size_t heir = client->device_count;
    for (size_t i = 0; i < client->device_count; i++) {
        const gpupool_device_properties *known = &client->devices[i].properties;
        const struct server *owner = client->devices[i].server;
        if (owner != server && !has_moved(owner, server))
            continue;
        bool is_same = *uuid && strncmp(known->uuid, uuid, sizeof known->uuid - 1) == 0;
        if (is_same && owner == server)
            return i;
        if (is_same || (owner == server && !known->uuid[0] && known->index == index))
            heir = i;
    }
    return heir;
}

/* With the lock held. */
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
static void hold_places(gpupool_client *client, size_t entry, size_t *next_server)
{
    for (; *next_server < client->server_count; ++*next_server) {
        struct server *server = client->servers[*next_server];
        if (server->name || server->entry >= entry)
            return;
        if (server->has_ordinal)
            continue;
        struct known_device *device = &client->devices[client->device_count++];
        *device = (struct known_device){.server = server, .is_placeholder = true};
        text_copy(device->properties.server, sizeof device->properties.server,
                  server->address.text);
        server->has_ordinal = true;
    }
}

static void learn(gpupool_client *client, const struct answer *answer)
{
    struct server *server = answer->server;
    for (size_t i = 0; !answer->error && i < answer->reply->n_devices; i++) {
        const PbDeviceProperties *properties = answer->reply->devices[i]->properties;
        size_t ordinal = ordinal_of(client, server, properties->uuid, properties->index);
        client->device_count += ordinal == client->device_count;
        client->devices[ordinal] = (struct known_device){.server = server};
        decode_properties(server, properties, &client->devices[ordinal].properties);
        answer->ordinals[i] = ordinal;
    }
    server->has_answered |= !answer->error;
    server->has_ordinal |= !answer->error;
    error_free(server->last_error);
    server->last_error = answer->error ? error_copy(answer->error) : NULL;
}

static int seniority(const struct server *server)
{
    return server->name ? server->has_ordinal : 2;
}

/* Whether a name's address leads to a daemon that has answered elsewhere too, as where a node has
 * both an IPv4 and an IPv6 address. */
static bool is_alias(const struct survey *survey, const struct answer *answer)
{
    if (answer->error || !answer->server->name)
        return false;
    for (const struct answer *other = survey->answers; other < survey->answers + survey->count;
         other++)
        if (!other->error && other->reply->instance_id == answer->reply->instance_id &&
            seniority(other->server) + (other < answer) > seniority(answer->server))
            return true;
    return false;
}

/* With the lock held. */
static gpupool_error *learn_all(gpupool_client *client, struct survey *survey)
{
    size_t most_new = client->server_count, next_server = 0;
    for (size_t i = survey->count; i-- > 0;) {
        if (is_alias(survey, &survey->answers[i]))
            survey_drop(survey, i);
        else if (!survey->answers[i].error)
            most_new += survey->answers[i].reply->n_devices;
    }
    TRY(make_room(client, most_new));
    for (size_t i = 0; i < survey->count; i++) {
        hold_places(client, survey->answers[i].entry, &next_server);
        if (survey->answers[i].server)
            learn(client, &survey->answers[i]);
    }
    hold_places(client, SIZE_MAX, &next_server);
    return NULL;
}

static gpupool_error *check_answer(const struct answer *answer)
{
    for (size_t i = 0; i < answer->reply->n_devices; i++) {
        const PbDevice *device = answer->reply->devices[i];
        if (!device->properties || !device->stats || !device->extended || !device->cal)
            return bad_reply(answer->server, "has an incomplete device");
    }
    return answer->reply->n_devices ? NULL : bad_reply(answer->server, "lists no device");
}

gpupool_error *survey_devices(gpupool_client *client, struct audience audience,
                              uint32_t holder_count, struct survey *out)
{
    PbListDevicesRequest request = pb_list_devices_request();
    request.holder_count = holder_count;
    TRY(survey_ask(client, audience, &UNARY(list_devices, &request, client->timeout), 1, out));
    for (struct answer *answer = out->answers; answer < out->answers + out->count; answer++)
        if (!answer->error && !(answer->error = check_answer(answer)) &&
            !(answer->ordinals = calloc(answer->reply->n_devices, sizeof *answer->ordinals)))
            answer->error = error_no_memory();
    client_lock(client);
    gpupool_error *error = learn_all(client, out);
    client_unlock(client);
    return error;
}

static bool is_same_server(const struct server *server, const void *other)
{
    return server == other;
}

static gpupool_error *refresh(gpupool_client *client, const struct server *only)
{
    struct survey survey;
    gpupool_error *error = survey_devices(
        client, (struct audience){only ? is_same_server : NULL, only, only != NULL}, 0, &survey);
    survey_destroy(&survey);
    return error;
}

static size_t known_count(gpupool_client *client)
{
    client_lock(client);
    size_t count = client->device_count;
    client_unlock(client);
    return count;
}

/* With the lock held: why there may be devices that the client does not know, or NULL. */
static gpupool_error *first_silence(const gpupool_client *client)
{
    for (size_t i = 0; i < client->server_count; i++) {
        const struct server *server = client->servers[i];
        if (!server->has_left && !server->has_answered && server->last_error)
            return error_copy(server->last_error);
    }
    for (size_t i = 0; i < client->name_count; i++)
        TRY(servers_name_error(client, &client->names[i]));
    return NULL;
}

gpupool_error *device_require(gpupool_client *client, size_t device)
{
    if (known_count(client) == 0)
        TRY(refresh(client, NULL));
    client_lock(client);
    size_t count = client->device_count;
    gpupool_error *error = count ? NULL : first_silence(client);
    client_unlock(client);
    if (!error && device >= count)
        return error_new(STATUS_NOT_FOUND, "there is no such device; this client knows %zu", count);
    return error;
}

/* What is known of a device. If its server has still not answered, that is the error. */
static gpupool_error *look_up(gpupool_client *client, size_t ordinal, struct known_device *out)
{
    bool has_asked = known_count(client) == 0;
    *out = (struct known_device){0};
    TRY(device_require(client, ordinal));
    for (;; has_asked = true) {
        client_lock(client);
        *out = client->devices[ordinal];
        gpupool_error *error = out->is_placeholder && has_asked && out->server->last_error
                                   ? error_copy(out->server->last_error)
                                   : NULL;
        client_unlock(client);
        if (!out->is_placeholder || has_asked)
            return error;
        TRY(refresh(client, out->server));
    }
}

static struct device_name name_of(const struct known_device *device)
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
    TRY(look_up(client, device, &known));
    *out = name_of(&known);
    return NULL;
}

gpupool_error *gpupool_device_count(gpupool_client *client, size_t *out)
{
    ENTER(client, out);
    TRY(refresh(client, NULL));
    *out = known_count(client);
    return NULL;
}

/* With the lock held. */
static gpupool_error *find_known(gpupool_client *client, const char *name, size_t *out)
{
    uint64_t index = UINT64_MAX;
    if (parse_u64(name, &index) && servers_present(client) > 1)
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
    TRY(first_silence(client));
    return error_new(STATUS_NOT_FOUND, "there is no device \"%s\"", name);
}

gpupool_error *gpupool_device_find(gpupool_client *client, const char *uuid_or_index, size_t *out)
{
    ENTER(client, uuid_or_index && out);
    char name[80];
    text_copy(name, sizeof name, uuid_or_index);
    for (bool has_asked = false;; has_asked = true) {
        client_lock(client);
        gpupool_error *error = find_known(client, text_trim(name), out);
        client_unlock(client);
        if (!error || has_asked || error_is(error, STATUS_INVALID_ARGUMENT))
            return error;
        error_free(error);
        TRY(refresh(client, NULL));
    }
}

static gpupool_error *fetch_properties(struct known_device *device)
{
    struct device_name name = name_of(device);
    PbGetDevicePropertiesRequest request = pb_get_device_properties_request();
    PbGetDevicePropertiesResponse *reply = NULL;
    request.device = name.text;
    TRY(CALL(device->server, get_device_properties, &request, &reply));
    gpupool_error *error =
        reply->properties ? NULL : bad_reply(device->server, "has no properties");
    if (!error)
        decode_properties(device->server, reply->properties, &device->properties);
    wire_free(reply);
    return error;
}

gpupool_error *gpupool_get_device_properties(gpupool_client *client, size_t device,
                                             gpupool_device_properties *out)
{
    ENTER(client, out);
    TRY(check_result(out));
    struct known_device known;
    gpupool_error *error = look_up(client, device, &known);
    if (!known.server)
        return error;
    if (error || (error = fetch_properties(&known)))
        text_copy(known.properties.unavailable_reason, sizeof known.properties.unavailable_reason,
                  error->message);
    error_free(error);
    write_result(out, &known.properties, sizeof known.properties);
    return NULL;
}

gpupool_error *view_server(const struct answer *answer, gpupool_server_info **out)
{
    size_t count = answer->error ? 0 : answer->reply->n_devices;
    gpupool_server_info *info =
        malloc(sizeof *info + count * (sizeof(struct device_view) + sizeof(void *)));
    if (!info)
        return error_no_memory();
    struct device_view *views = (void *)(info + 1);
    const gpupool_device_info **list = (void *)&views[count];
    *info = (gpupool_server_info){.struct_size = sizeof *info,
                                  .server = answer->address,
                                  .error = answer->error,
                                  .node_name = "",
                                  .server_version = "",
                                  .tenant = "",
                                  .local =
                                      answer->server && address_is_local(&answer->server->address)};
    for (size_t i = 0; i < count; i++) {
        view_device(&views[i], answer->server, answer->reply->devices[i]);
        views[i].info.device = answer->ordinals[i];
        list[i] = &views[i].info;
    }
    if (!answer->error) {
        info->node_name = answer->reply->node_name;
        info->server_version = answer->reply->server_version;
        info->instance_id = answer->reply->instance_id;
        info->tenant = answer->reply->tenant;
        info->role = answer->reply->role;
        info->devices = list;
        info->device_count = count;
    }
    *out = info;
    return NULL;
}

gpupool_error *gpupool_list_servers(gpupool_client *client,
                                    int (*visit)(const gpupool_server_info *, void *),
                                    void *context)
{
    ENTER(client, visit);
    struct survey survey;
    bool stop = false;
    gpupool_error *error = survey_devices(client, (struct audience){0}, VIEW_HOLDERS, &survey);
    for (size_t i = 0; i < survey.count && !error && !stop; i++) {
        gpupool_server_info *info = NULL;
        if (!(error = view_server(&survey.answers[i], &info)))
            stop = visit(info, context) != 0;
        free(info);
    }
    survey_destroy(&survey);
    return error;
}
