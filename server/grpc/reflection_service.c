/* Server reflection, v1 and v1alpha, which have the same messages. */
#include <pthread.h>
#include <stdlib.h>

#include "google/protobuf/descriptor.pb-c.h"
#include "grpc/reflection/v1/reflection.pb-c.h"
#include "server/base/field_checks.h"
#include "server/grpc/standard_services.h"

typedef Google__Protobuf__FileDescriptorProto File;
typedef Google__Protobuf__DescriptorProto MessageType;
typedef Google__Protobuf__EnumDescriptorProto EnumType;
typedef Grpc__Reflection__V1__ServerReflectionRequest Request;
typedef Grpc__Reflection__V1__ServerReflectionResponse Response;

#define ASKS_FOR(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define ANSWERS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

enum { MAX_FILES = 32, MAX_SERVICES = 16, MAX_REQUEST_BYTES = 4096, CODE_NOT_FOUND = 5 };

EMBED_FILE(descriptor_set, DESCRIPTOR_SET_PATH);

/* Unpacked at the first call, and kept. Each file comes after those that it imports. */
static Google__Protobuf__FileDescriptorSet *files;
static pthread_mutex_t files_lock = PTHREAD_MUTEX_INITIALIZER;

static bool load_files(void)
{
    pthread_mutex_lock(&files_lock);
    if (!files)
        files = google__protobuf__file_descriptor_set__unpack(
            NULL, (uintptr_t)descriptor_set_end - (uintptr_t)descriptor_set, descriptor_set);
    bool is_loaded = files && files->n_file <= MAX_FILES;
    pthread_mutex_unlock(&files_lock);
    return is_loaded;
}

/* What follows `parent` in a dotted symbol: "" if it is the parent itself, NULL if it is outside.
 */
static const char *within(const char *symbol, const char *parent)
{
    size_t length = strlen(parent);
    if (!symbol || strncmp(symbol, parent, length) != 0)
        return NULL;
    if (symbol[length] == '.')
        return symbol + length + 1;
    if (symbol[length] == '\0')
        return "";
    return NULL;
}

/* Whether what follows a parent is that member, or is empty and so stands for the parent. */
static bool is_member_or_parent(const char *symbol, const char *name)
{
    return symbol && (!*symbol || strcmp(symbol, name) == 0);
}

/* An enum's values are its siblings. */
static bool enums_define(EnumType *const *types, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; k < types[i]->n_value; k++)
            if (strcmp(symbol, types[i]->name) == 0 ||
                strcmp(symbol, types[i]->value[k]->name) == 0)
                return true;
    return false;
}

static bool messages_define(MessageType *const *types, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++) {
        const MessageType *type = types[i];
        const char *rest = within(symbol, type->name);
        if (!rest)
            continue;
        for (size_t k = 0; k < type->n_field; k++)
            if (is_member_or_parent(rest, type->field[k]->name))
                return true;
        return !*rest || enums_define(type->enum_type, type->n_enum_type, rest) ||
               messages_define(type->nested_type, type->n_nested_type, rest);
    }
    return false;
}

static bool file_defines(const File *file, const char *full_symbol)
{
    const char *symbol = within(full_symbol, file->package);
    if (!symbol)
        return false;
    for (size_t i = 0; i < file->n_service; i++)
        for (size_t k = 0; k < file->service[i]->n_method; k++)
            if (is_member_or_parent(within(symbol, file->service[i]->name),
                                    file->service[i]->method[k]->name))
                return true;
    return enums_define(file->enum_type, file->n_enum_type, symbol) ||
           messages_define(file->message_type, file->n_message_type, symbol);
}

static bool is_asked_for(const File *file, const Request *request)
{
    if (request->message_request_case == ASKS_FOR(FILE_BY_FILENAME))
        return strcmp(file->name, request->file_by_filename) == 0;
    return request->message_request_case == ASKS_FOR(FILE_CONTAINING_SYMBOL) &&
           file_defines(file, request->file_containing_symbol);
}

static bool is_imported(const File *file, File *const *importers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; k < importers[i]->n_dependency; k++)
            if (strcmp(importers[i]->dependency[k], file->name) == 0)
                return true;
    return false;
}

/* The file that was asked for and all that it imports. Returns how many. */
static size_t choose_files(const Request *request, File *out[MAX_FILES])
{
    size_t count = 0;
    for (size_t i = files->n_file; i > 0; i--) {
        File *file = files->file[i - 1];
        if ((count == 0 && is_asked_for(file, request)) || is_imported(file, out, count))
            out[count++] = file;
    }
    return count;
}

/* No message if there is no such file. */
static struct rpc_buffer answer_with_files(const Request *request, Response reply)
{
    File *chosen[MAX_FILES];
    ProtobufCBinaryData list[MAX_FILES];
    struct rpc_buffer answer = {0};
    size_t count = choose_files(request, chosen);
    bool is_complete = count > 0;
    for (size_t i = 0; i < count; i++) {
        list[i].len = google__protobuf__file_descriptor_proto__get_packed_size(chosen[i]);
        list[i].data = malloc(list[i].len);
        if (list[i].data)
            google__protobuf__file_descriptor_proto__pack(chosen[i], list[i].data);
        else
            is_complete = false;
    }
    Grpc__Reflection__V1__FileDescriptorResponse found =
        GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
    found.file_descriptor_proto = list;
    found.n_file_descriptor_proto = count;
    reply.message_response_case = ANSWERS(FILE_DESCRIPTOR_RESPONSE);
    reply.file_descriptor_response = &found;
    if (is_complete)
        answer = rpc_buffer_pack(&reply);
    for (size_t i = 0; i < count; i++)
        free(list[i].data);
    return answer;
}

static struct rpc_buffer answer_with_services(Response reply)
{
    char full_names[MAX_SERVICES][128];
    Grpc__Reflection__V1__ServiceResponse services[MAX_SERVICES], *list[MAX_SERVICES];
    Grpc__Reflection__V1__ListServiceResponse found =
        GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
    for (size_t i = 0; i < files->n_file; i++) {
        const File *file = files->file[i];
        for (size_t k = 0; k < file->n_service && found.n_service < MAX_SERVICES; k++) {
            size_t at = found.n_service++;
            (void)snprintf(full_names[at], sizeof full_names[at], "%s.%s", file->package,
                           file->service[k]->name);
            grpc__reflection__v1__service_response__init(&services[at]);
            list[at] = &services[at];
            services[at].name = full_names[at];
        }
    }
    found.service = list;
    reply.message_response_case = ANSWERS(LIST_SERVICES_RESPONSE);
    reply.list_services_response = &found;
    return rpc_buffer_pack(&reply);
}

static bool has_message_type(MessageType *const *types, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++) {
        const char *rest = within(symbol, types[i]->name);
        if (rest)
            return strcmp(symbol, types[i]->name) == 0 ||
                   has_message_type(types[i]->nested_type, types[i]->n_nested_type, rest);
    }
    return false;
}

static bool is_message_type(const char *full_symbol)
{
    for (size_t i = 0; i < files->n_file; i++) {
        const File *file = files->file[i];
        if (has_message_type(file->message_type, file->n_message_type,
                             within(full_symbol, file->package)))
            return true;
    }
    return false;
}

/* None of the files extends a type. */
static struct rpc_buffer answer_with_no_extensions(char *type_name, Response reply)
{
    Grpc__Reflection__V1__ExtensionNumberResponse none =
        GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
    none.base_type_name = type_name;
    reply.message_response_case = ANSWERS(ALL_EXTENSION_NUMBERS_RESPONSE);
    reply.all_extension_numbers_response = &none;
    return rpc_buffer_pack(&reply);
}

static const char *subject_of(const Request *request)
{
    switch (request->message_request_case) {
    case ASKS_FOR(FILE_BY_FILENAME):
        return request->file_by_filename;
    case ASKS_FOR(FILE_CONTAINING_SYMBOL):
        return request->file_containing_symbol;
    case ASKS_FOR(FILE_CONTAINING_EXTENSION):
        return request->file_containing_extension->containing_type;
    case ASKS_FOR(ALL_EXTENSION_NUMBERS_OF_TYPE):
        return request->all_extension_numbers_of_type;
    case ASKS_FOR(LIST_SERVICES):
        return request->list_services;
    default:
        return "";
    }
}

/* The reply echoes the request, so that must be short and fit for a strict client to read. */
static gpupool_error *check_request(const Request *request)
{
    if (protobuf_c_message_get_packed_size(&request->base) > MAX_REQUEST_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT, "a reflection request is at most %d bytes",
                         MAX_REQUEST_BYTES);
    TRY(check_text("the host", request->host, MAX_REQUEST_BYTES));
    return check_text("what the request asks for", subject_of(request), MAX_REQUEST_BYTES);
}

static struct rpc_buffer answer(const Request *request)
{
    /* Unknown fields are not echoed: protobuf-c takes some that no client would. */
    Request echo = *request;
    Grpc__Reflection__V1__ExtensionRequest extension;
    echo.base.n_unknown_fields = 0;
    if (echo.message_request_case == ASKS_FOR(FILE_CONTAINING_EXTENSION)) {
        extension = *request->file_containing_extension;
        extension.base.n_unknown_fields = 0;
        echo.file_containing_extension = &extension;
    }

    Response reply = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    reply.valid_host = request->host;
    reply.original_request = &echo;
    if (request->message_request_case == ASKS_FOR(LIST_SERVICES))
        return answer_with_services(reply);
    if (request->message_request_case == ASKS_FOR(ALL_EXTENSION_NUMBERS_OF_TYPE) &&
        is_message_type(request->all_extension_numbers_of_type))
        return answer_with_no_extensions(request->all_extension_numbers_of_type, reply);
    struct rpc_buffer found = answer_with_files(request, reply);
    if (found.bytes)
        return found;

    Grpc__Reflection__V1__ErrorResponse failure = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
    failure.error_code = CODE_NOT_FOUND;
    failure.error_message = "no such file, symbol or extension";
    reply.message_response_case = ANSWERS(ERROR_RESPONSE);
    reply.error_response = &failure;
    return rpc_buffer_pack(&reply);
}

static void on_request(void *call, struct rpc_buffer message);

static void on_answered(void *call, bool is_sent)
{
    if (is_sent)
        rpc_call_receive(call, on_request, call);
    else
        rpc_call_reply(call, NULL, NULL);
}

static void on_request(void *call, struct rpc_buffer message)
{
    Request *request = NULL;
    gpupool_error *error = NULL;
    if (message.bytes)
        error = rpc_buffer_unpack(
            &message, &grpc__reflection__v1__server_reflection_request__descriptor, &request);
    rpc_buffer_clear(&message);
    if (request)
        error = check_request(request);
    if (request && !error)
        rpc_call_send(call, answer(request), on_answered, call);
    else
        rpc_call_reply(call, error, NULL);
    wire_free(request);
}

void handle_reflect(struct rpc_call *call, const void *message)
{
    (void)message;
    if (load_files())
        rpc_call_receive(call, on_request, call);
    else
        rpc_call_reply(call, error_no_memory(), NULL);
}
