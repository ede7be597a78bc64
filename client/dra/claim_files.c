#include "client/dra/claim_files.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/support/strings.h"
#include "client/dra/files.h"
#include "common/text.h"

#define STATE_SUFFIX ".json"
#define CONTAINER_TOKEN_FOLDER "/run/gpupool-claims"
/* The first that has additionalGids. */
#define CDI_VERSION "0.7.0"

struct paths {
    char state[PATH_MAX], token[PATH_MAX], cdi[PATH_MAX];
};

static struct paths paths_of(const struct options *options, const char *uid)
{
    INVARIANT(is_uid(uid));
    struct paths paths;
    (void)snprintf(paths.state, PATH_MAX, "%s/%s" STATE_SUFFIX, options->claims_folder, uid);
    (void)snprintf(paths.token, PATH_MAX, "%s/%s" TOKEN_SUFFIX, options->claims_folder, uid);
    (void)snprintf(paths.cdi, PATH_MAX, "%s/%s-%s.json", options->cdi_folder, options->driver_name,
                   uid);
    return paths;
}

gpupool_error *claim_files_store(const struct options *options, const struct claim *claim)
{
    char *text = claim_encode(claim);
    gpupool_error *error = file_write_durably(paths_of(options, claim->id.uid).state, text, 0600);
    free(text);
    return error;
}

static gpupool_error *load_one(const struct options *options, const char *uid, struct claim *out)
{
    struct paths paths = paths_of(options, uid);
    char *text = NULL;
    TRY(file_read(paths.state, &text));
    gpupool_error *error = claim_decode(text, out);
    free(text);
    if (!error && strcmp(out->id.uid, uid) != 0)
        error = error_new(STATUS_INVALID_ARGUMENT, "it is another claim's");
    return error_wrap(error, "%s", paths.state);
}

gpupool_error *claim_files_load(const struct options *options,
                                void (*take)(void *state, struct claim *claim), void *state)
{
    DIR *folder = opendir(options->claims_folder);
    if (!folder)
        return file_error("read", options->claims_folder);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char uid[UID_BYTES];
        text_copy(uid, sizeof uid, entry->d_name);
        if (!is_uid(uid) || strcmp(entry->d_name + strlen(uid), STATE_SUFFIX) != 0)
            continue;
        struct claim *claim = or_exit(malloc(sizeof *claim));
        gpupool_error *error = load_one(options, uid, claim);
        if (error) {
            log_error("a claim is not restored: %s", error->message);
            free(claim);
        } else {
            take(state, claim);
        }
        error_free(error);
    }
    closedir(folder);
    return NULL;
}

bool claim_files_are_stored(const struct options *options, const char *uid)
{
    return access(paths_of(options, uid).state, F_OK) == 0 || errno != ENOENT;
}

static json_t *describe_environment(const struct options *options, const struct claim *claim,
                                    const char *token_path)
{
    const gpupool_lease *lease = claim->shares[0].lease;
    const char *server = options->server.text;
    json_t *list = json_pack(
        "[ooo]", json_sprintf("GPUPOOL_SERVERS=%s", server),
        json_sprintf("GPUPOOL_TOKEN_FILE=%s", token_path),
        json_sprintf("GPUPOOL_TIMEOUT=%" PRIu64 "ms", options->client_timeout / MILLISECOND));
    if (gpupool_lease_has_vault(lease))
        json_array_append_new(list, json_sprintf("GPUPOOL_VAULTS=%" PRIu64 "@%s",
                                                 gpupool_lease_instance_id(lease), server));

    /* NVIDIA's hook takes one figure for all of a container's GPUs. */
    uint64_t most = 0;
    for (size_t i = 0; i < claim->share_count; i++)
        if (is_gpu(claim->shares[i].uuid))
            most = max_u64(most, round_up(claim->shares[i].bytes, MIB) / MIB);
    if (most) {
        json_array_append_new(list, json_sprintf("NVIDIA_GPU_MEMORY_REQUEST=%" PRIu64, most));
        json_array_append_new(list, json_sprintf("NVIDIA_GPU_MEMORY_LIMIT=%" PRIu64, most));
    }
    return list;
}

static json_t *describe_mount(const char *host_path, const char *container_path)
{
    return json_pack("{ss ss ss s[sssss]}", "hostPath", host_path, "containerPath", container_path,
                     "type", "bind", "options", "bind", "ro", "nosuid", "nodev", "noexec");
}

static char *describe_for_cdi(const struct options *options, const struct claim *claim,
                              const char *token_on_host)
{
    char *token_path = text_of(CONTAINER_TOKEN_FOLDER "/%s" TOKEN_SUFFIX, claim->id.uid);
    /* The folder and not the socket, which each daemon makes anew. */
    json_t *edits = json_pack(
        "{so s[oo] s[i]}", "env", describe_environment(options, claim, token_path), "mounts",
        describe_mount(options->server_folder, options->server_folder),
        describe_mount(token_on_host, token_path), "additionalGids", (int)options->socket_group);
    json_t *spec = json_pack("{ss so s[{ss so}]}", "cdiVersion", CDI_VERSION, "kind",
                             json_sprintf("%s/" CDI_CLASS, options->driver_name), "devices", "name",
                             claim->id.uid, "containerEdits", edits);
    char *text = or_exit(json_dumps(spec, JSON_INDENT(2)));
    json_decref(spec);
    free(token_path);
    return text;
}

gpupool_error *claim_files_offer(const struct options *options, const struct claim *claim)
{
    struct paths paths = paths_of(options, claim->id.uid);
    /* A container may run as anyone. On the node, the folder keeps others out. */
    TRY(file_write(paths.token, claim->token, 0444));
    TRY(folder_make(options->cdi_folder, 0755));
    char *text = describe_for_cdi(options, claim, paths.token);
    gpupool_error *error = file_write(paths.cdi, text, 0644);
    free(text);
    return error;
}

bool claim_files_are_offered(const struct options *options, const char *uid)
{
    struct paths paths = paths_of(options, uid);
    return access(paths.token, F_OK) == 0 && access(paths.cdi, F_OK) == 0;
}

gpupool_error *claim_files_remove(const struct options *options, const char *uid)
{
    struct paths paths = paths_of(options, uid);
    TRY(file_remove(paths.cdi));
    TRY(file_remove(paths.token));
    return file_remove(paths.state);
}
