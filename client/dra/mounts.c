#include "client/dra/mounts.h"

#include <stdio.h>
#include <string.h>

#include "client/dra/claim_files.h"
#include "client/dra/files.h"
#include "common/text.h"

enum { OCTAL = 8, ESCAPE_DIGITS = 3 };

struct mount {
    const char *device, *root, *point;
};

/* The kernel writes a space as \040, and likewise a tab, a line's end and a backslash. */
static const char *unescape(char *field)
{
    char *to = field;
    for (const char *from = field; *from; to++) {
        *to = *from++;
        if (*to == '\\' && strspn(from, "01234567") >= ESCAPE_DIGITS) {
            *to = (char)strtol((char[]){from[0], from[1], from[2], '\0'}, NULL, OCTAL);
            from += ESCAPE_DIGITS;
        }
    }
    *to = '\0';
    return field;
}

static bool visit_mounts(const char *path, void (*visit)(const struct mount *, void *), void *state)
{
    FILE *stream = fopen(path, "re");
    if (!stream)
        return false;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, stream) > 0;) {
        enum { ID, PARENT, DEVICE, ROOT, POINT, FIELD_COUNT };
        char *fields[FIELD_COUNT], *rest = line;
        for (size_t i = 0; i < FIELD_COUNT; i++)
            fields[i] = strsep(&rest, " ");
        if (rest)
            visit(&(struct mount){fields[DEVICE], unescape(fields[ROOT]), unescape(fields[POINT])},
                  state);
    }
    free(line);
    (void)fclose(stream);
    return true;
}

/* What is left of the path from its slash on, or NULL if it is not in the folder. */
static const char *below(const char *folder, const char *path)
{
    size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    bool is_inside = strncmp(folder, path, length) == 0 && (!path[length] || path[length] == '/');
    return is_inside ? path + length : NULL;
}

struct source_query {
    char folder[PATH_MAX];
    size_t shortest_rest;
    struct mount_source *source;
};

static void seek_source(const struct mount *mount, void *state)
{
    struct source_query *query = state;
    const char *rest = below(mount->point, query->folder);
    if (!rest || strlen(rest) > query->shortest_rest)
        return;
    query->shortest_rest = strlen(rest);
    text_copy(query->source->device, sizeof query->source->device, mount->device);
    (void)snprintf(query->source->path, sizeof query->source->path, "%s%s",
                   strcmp(mount->root, "/") == 0 ? "" : mount->root, rest);
}

gpupool_error *mount_source_of(const char *folder, struct mount_source *out)
{
    struct source_query query = {.shortest_rest = SIZE_MAX, .source = out};
    if (!realpath(folder, query.folder))
        return file_error("examine", folder);
    if (!visit_mounts("/proc/self/mountinfo", seek_source, &query))
        return file_error("read", "/proc/self/mountinfo");
    if (query.shortest_rest == SIZE_MAX)
        return error_new(STATUS_NOT_FOUND, "/proc/self/mountinfo has no mount for %s", folder);
    return NULL;
}

struct claim_query {
    const struct mount_source *folder;
    struct mounted_claims *claims;
};

static void seek_claim(const struct mount *mount, void *state)
{
    const struct claim_query *query = state;
    const char *rest = below(query->folder->path, mount->root);
    if (!rest || !*rest || strcmp(mount->device, query->folder->device) != 0 ||
        query->claims->count == MAX_MOUNTED_CLAIMS)
        return;
    char *uid = query->claims->uids[query->claims->count];
    text_copy(uid, UID_BYTES, rest + 1);
    /* The kernel adds a note after the name of a file that has been replaced. */
    if (is_uid(uid) && strncmp(rest + UID_BYTES, TOKEN_SUFFIX, strlen(TOKEN_SUFFIX)) == 0)
        query->claims->count++;
}

bool mounts_find_claims(const struct mount_source *claims_folder, pid_t pid,
                        struct mounted_claims *out)
{
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%d/mountinfo", (int)pid);
    out->count = 0;
    return visit_mounts(path, seek_claim, &(struct claim_query){claims_folder, out});
}
