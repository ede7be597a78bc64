#include "client/cli/commands/run/descendants.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"

enum { MAX_ANCESTORS = 4096 };

bool has_own_proc(void)
{
    char self[24] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

/* 0 if the process has gone. It also notes whether the process is a guardian. */
static pid_t parent_of(pid_t pid, bool *has_met_guardian)
{
    char text[256];
    (void)snprintf(text, sizeof text, "/proc/%d/stat", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    size_t length = fread(text, 1, sizeof text - 1, file);
    text[length] = '\0';
    (void)fclose(file);
    if (strstr(text, " (" GUARDIAN_NAME ") "))
        *has_met_guardian = true;
    /* "PID (NAME) STATE PARENT ...", where the name can hold anything. */
    const char *end = strrchr(text, ')');
    if (!end || strlen(end) <= strlen(") S "))
        return 0;
    return (pid_t)strtol(end + strlen(") S "), NULL, 10);
}

static bool descends(pid_t pid, bool *has_met_guardian)
{
    for (int i = 0; i < MAX_ANCESTORS && pid > 1; i++) {
        pid = parent_of(pid, has_met_guardian);
        if (pid == getpid())
            return true;
    }
    return false;
}

bool is_descendant(pid_t pid)
{
    bool has_met_guardian = false;
    return descends(pid, &has_met_guardian);
}

bool is_in_own_job(pid_t pid)
{
    bool has_met_guardian = false;
    return descends(pid, &has_met_guardian) && !has_met_guardian;
}

/* A stopped process is woken, so that it can act on the signal. */
static void signal_and_wake(pid_t pid, int number)
{
    INVARIANT(pid > 0); /* Any other number would signal a whole group. */
    kill(pid, number);
    kill(pid, SIGCONT);
}

size_t signal_descendants(pid_t command, int number)
{
    size_t count = 0;
    DIR *processes = NULL;
    if (has_own_proc())
        processes = opendir("/proc");
    if (command) {
        signal_and_wake(command, number);
        count++;
    }
    if (!processes)
        return count;
    for (const struct dirent *entry = readdir(processes); entry; entry = readdir(processes)) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid != command && is_descendant(pid)) {
            signal_and_wake(pid, number);
            count++;
        }
    }
    closedir(processes);
    return count;
}
