#include "client/dra/api_server.h"

#include <curl/curl.h>
#include <stdlib.h>

#include "client/cli/support/strings.h"
#include "client/dra/counters.h"
#include "client/dra/files.h"
#include "client/dra/json_path.h"
#include "client/dra/spelling.h"
#include "common/text.h"

#define TIMEOUT_SECONDS 10L
#define MAX_REPLY_BYTES (16 * MIB)
enum { HTTP_OK = 200, HTTP_REDIRECT = 300, HTTP_NOT_FOUND = 404 };

struct api_server {
    const struct options *options;
    CURL *curl;
    char failure[CURL_ERROR_SIZE];
    char *reply;
    size_t reply_bytes;
};

/* The token must not cross a network in clear text. */
static bool is_safe_url(const char *text)
{
    CURLU *url = or_exit(curl_url());
    char *scheme = NULL, *host = NULL;
    struct address address;
    bool is_safe = false;
    if (!curl_url_set(url, CURLUPART_URL, text, 0) &&
        !curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) &&
        !curl_url_get(url, CURLUPART_HOST, &host, 0)) {
        gpupool_error *error = address_parse(host, &address);
        bool is_loopback = !error && !address_is_unix(&address) && address_is_local(&address);
        is_safe = strcmp(scheme, "https") == 0 || (strcmp(scheme, "http") == 0 && is_loopback);
        error_free(error);
    }
    curl_free(scheme);
    curl_free(host);
    curl_url_cleanup(url);
    return is_safe;
}

static size_t receive(const char *bytes, size_t unit, size_t count, void *state)
{
    struct api_server *api = state;
    size_t size = unit * count;
    if (size == 0 || api->reply_bytes + size > MAX_REPLY_BYTES)
        return 0;
    api->reply = or_exit(realloc(api->reply, api->reply_bytes + size));
    memcpy(api->reply + api->reply_bytes, bytes, size);
    api->reply_bytes += size;
    return size;
}

/* It is read for each request, since the kubelet replaces it. */
static gpupool_error *read_authorization(const struct options *options, char **out)
{
    char *text = NULL;
    TRY(error_restate(file_read(options->api_token_file, &text), STATUS_UNAUTHENTICATED,
                      "--api-token-file"));
    const char *token = text_trim(text);
    gpupool_error *error = NULL;
    if (!*token || strpbrk(token, "\r\n"))
        error = error_new(STATUS_UNAUTHENTICATED, "--api-token-file: %s must have one line",
                          options->api_token_file);
    else
        *out = text_of("Authorization: Bearer %s", token);
    free(text);
    return error;
}

gpupool_error *api_server_open(const struct options *options, struct api_server **out)
{
    if (!is_safe_url(options->api_server))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "--api-server must be an https:// URL, or an http:// one on loopback");
    char *authorization = NULL;
    TRY(read_authorization(options, &authorization));
    free(authorization);

    struct api_server *api = or_exit(calloc(1, sizeof *api));
    api->options = options;
    api->curl = or_exit(curl_easy_init());
    curl_easy_setopt(api->curl, CURLOPT_CAINFO, options->api_ca);
    curl_easy_setopt(api->curl, CURLOPT_CAPATH, NULL);
    curl_easy_setopt(api->curl, CURLOPT_PROXY, "");
    curl_easy_setopt(api->curl, CURLOPT_NOSIGNAL, 1L);
    /* With HTTP/2, a connection to a host that has died would outlast a timeout. */
    curl_easy_setopt(api->curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(api->curl, CURLOPT_TIMEOUT, TIMEOUT_SECONDS);
    curl_easy_setopt(api->curl, CURLOPT_USERAGENT, "gpupool-dra/" PROJECT_VERSION);
    curl_easy_setopt(api->curl, CURLOPT_ERRORBUFFER, api->failure);
    curl_easy_setopt(api->curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(api->curl, CURLOPT_WRITEDATA, api);
    *out = api;
    return NULL;
}

static gpupool_error *exchange(struct api_server *api, const char *method, const char *url,
                               const json_t *body)
{
    char *authorization = NULL, *text = NULL;
    TRY(read_authorization(api->options, &authorization));
    struct curl_slist *headers = or_exit(curl_slist_append(NULL, authorization));
    headers = or_exit(curl_slist_append(headers, "Accept: application/json"));
    curl_easy_setopt(api->curl, CURLOPT_HTTPGET, 1L);
    if (body) {
        text = or_exit(json_dumps(body, JSON_COMPACT));
        headers = or_exit(curl_slist_append(headers, "Content-Type: application/apply-patch+yaml"));
        curl_easy_setopt(api->curl, CURLOPT_POSTFIELDS, text);
    }
    curl_easy_setopt(api->curl, CURLOPT_CUSTOMREQUEST, method);
    curl_easy_setopt(api->curl, CURLOPT_URL, url);
    curl_easy_setopt(api->curl, CURLOPT_HTTPHEADER, headers);
    api->reply_bytes = 0;
    CURLcode code = curl_easy_perform(api->curl);
    curl_slist_free_all(headers);
    free(text);
    free(authorization);
    if (code != CURLE_OK)
        return error_new(STATUS_UNAVAILABLE, "no answer from the API server at %s: %s",
                         api->options->api_server,
                         *api->failure ? api->failure : curl_easy_strerror(code));
    return NULL;
}

static gpupool_error *judge(long status, const json_t *reply, const char *method, const char *path)
{
    if (status >= HTTP_OK && status < HTTP_REDIRECT && json_is_object(reply))
        return NULL;
    const char *message = text_or(json_text_at(reply, "message"), "no object that says why");
    const char *missing = json_text_at(reply, "details.name");
    if (status == HTTP_NOT_FOUND && json_has_text(reply, "reason", "NotFound") && missing &&
        strcmp(missing, strrchr(path, '/') + 1) == 0)
        return error_new(STATUS_NOT_FOUND, "%s", message);
    return error_new(STATUS_PROTOCOL_ERROR, "the API server answered %s %s with %ld: %s", method,
                     path, status, message);
}

gpupool_error *api_request(struct api_server *api, const char *method, const json_t *body,
                           json_t **out, const char *path_format, ...)
{
    va_list arguments;
    va_start(arguments, path_format);
    char *path = text_of_va(path_format, arguments);
    va_end(arguments);
    const char *server = api->options->api_server;
    int length = (int)strlen(server);
    char *url = text_of("%.*s%s", server[length - 1] == '/' ? length - 1 : length, server, path);

    json_t *reply = NULL;
    gpupool_error *error = exchange(api, method, url, body);
    if (!error) {
        long status = 0;
        curl_easy_getinfo(api->curl, CURLINFO_RESPONSE_CODE, &status);
        /* A claim may carry any JSON for another driver, with a NUL in it too. */
        reply = json_loadb(api->reply, api->reply_bytes, JSON_ALLOW_NUL, NULL);
        error = judge(status, reply, method, path);
    }
    if (error && !error_is(error, STATUS_NOT_FOUND))
        dra_counters.api_failures_total++;
    if (!error && out)
        *out = json_incref(reply);
    json_decref(reply);
    free(url);
    free(path);
    return error;
}

static gpupool_error *read_uid(const json_t *object, const char *name, char *out)
{
    const char *uid = json_text_at(object, "metadata.uid");
    if (!is_uid(uid) || !json_has_text(object, "metadata.name", name))
        return error_new(STATUS_PROTOCOL_ERROR, "the API server's answer has no UID of %s", name);
    text_copy(out, UID_BYTES, uid);
    return NULL;
}

gpupool_error *api_get_claim(struct api_server *api, const char *name_space, const char *name,
                             const char *uid, json_t **out)
{
    json_t *claim = NULL;
    char found[UID_BYTES];
    TRY(api_request(api, "GET", NULL, &claim, RESOURCE_API "/namespaces/%s/resourceclaims/%s",
                    name_space, name));
    gpupool_error *error = read_uid(claim, name, found);
    if (!error && strcmp(found, uid) != 0)
        error =
            error_new(STATUS_NOT_FOUND, "the claim has been replaced by one with UID %s", found);
    if (error)
        json_decref(claim);
    else
        *out = claim;
    return error;
}

gpupool_error *api_get_uid(struct api_server *api, const char *kind, const char *name, char *out)
{
    json_t *object = NULL;
    TRY(api_request(api, "GET", NULL, &object, "/api/v1/%s/%s", kind, name));
    gpupool_error *error = read_uid(object, name, out);
    json_decref(object);
    return error;
}
