#include "server/backend/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"
#include "common/text.h"
#include "common/units.h"

/* The fields of a line of /proc/self/mountinfo that matter here. */
struct mount {
    char root[PATH_MAX]; /* The group that shows at the mount point. */
    char point[PATH_MAX];
    char type[16];
    char options[256];
};

/* It cuts up the list. */
static bool names_memory(char *controllers)
{
    for (const char *item = text_next_item(&controllers); item; item = text_next_item(&controllers))
        if (strcmp(item, "memory") == 0)
            return true;
    return false;
}

/* The kernel writes a space or a backslash in a path as a backslash and three octal digits. */
static void unescape(char *path)
{
    char *out = path;
    for (const char *at = path; *at; at++) {
        if (*at == '\\' && strspn(at + 1, "01234567") >= 3) {
            *out++ = (char)strtol((char[]){at[1], at[2], at[3], '\0'}, NULL, 8);
            at += 3;
        } else {
            *out++ = *at;
        }
    }
    *out = '\0';
}

static bool parse_mount(const char *line, struct mount *out)
{
    const char *tail = strstr(line, " - ");
    if (!tail || sscanf(line, "%*s %*s %*s %4095s %4095s", out->root, out->point) != 2 ||
        sscanf(tail, " - %15s %*s %255s", out->type, out->options) != 2)
        return false;
    unescape(out->root);
    unescape(out->point);
    return true;
}

/* The number after `key` at the start of a line, or UINT64_MAX if the file has none. */
static uint64_t read_limit(const char *folder, const char *name, const char *key)
{
    char path[2 * PATH_MAX + 32], line[128];
    uint64_t limit = UINT64_MAX, number;
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return limit;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0 && parse_u64(line + strlen(key), &number))
            limit = number;
    (void)fclose(file);
    return limit;
}

static uint64_t limit_of_group(const char *folder)
{
    uint64_t version_2 = read_limit(folder, "memory.max", "");
    uint64_t version_1 = read_limit(folder, "memory.limit_in_bytes", "");
    /* Version 1 also tells of the groups above the mount's root, which a container cannot see. */
    uint64_t inherited = read_limit(folder, "memory.stat", "hierarchical_memory_limit ");
    return min_u64(version_2, min_u64(version_1, inherited));
}

/* Of the group, and of each above it as far as the mount's root. */
static uint64_t limit_in_mount(const struct mount *mount, const char *group)
{
    size_t root_length = strcmp(mount->root, "/") == 0 ? 0 : strlen(mount->root);
    if (strncmp(group, mount->root, root_length) != 0 ||
        (group[root_length] && group[root_length] != '/'))
        return UINT64_MAX;
    char folder[2 * PATH_MAX];
    (void)snprintf(folder, sizeof folder, "%s%s", mount->point, group + root_length);
    uint64_t limit = limit_of_group(folder);
    const char *below_point = folder + strlen(mount->point);
    for (char *slash = strrchr(below_point, '/'); slash; slash = strrchr(below_point, '/')) {
        *slash = '\0';
        limit = min_u64(limit, limit_of_group(folder));
    }
    return limit;
}

static uint64_t limit_in_hierarchy(const char *group, bool is_version_2)
{
    uint64_t limit = UINT64_MAX;
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    if (!mounts)
        return limit;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, mounts) > 0;) {
        struct mount mount;
        if (!parse_mount(line, &mount) ||
            strcmp(mount.type, is_version_2 ? "cgroup2" : "cgroup") != 0)
            continue;
        if (is_version_2 || names_memory(mount.options))
            limit = min_u64(limit, limit_in_mount(&mount, group));
    }
    free(line);
    (void)fclose(mounts);
    return limit;
}

uint64_t cgroup_memory_limit(void)
{
    uint64_t limit = UINT64_MAX;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return limit;
    /* Each line is NUMBER:CONTROLLERS:GROUP, and version 2 names no controllers. */
    for (char line[PATH_MAX + 256]; fgets(line, sizeof line, groups);) {
        char *group = text_trim(line);
        (void)strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group)
            continue;
        bool is_version_2 = !*controllers;
        if (is_version_2 || names_memory(controllers))
            limit = min_u64(limit, limit_in_hierarchy(group, is_version_2));
    }
    (void)fclose(groups);
    return limit;
}
