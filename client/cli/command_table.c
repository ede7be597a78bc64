#include "client/cli/command_table.h"

#include <string.h>

/* The row X(NAME) stands for the NAME_command that a file in commands/ defines. */
#define COMMANDS(X) \
    X(devices) \
    X(stats) \
    X(top) \
    X(health) \
    X(doctor) \
    X(leases) \
    X(allocations) \
    X(events) \
    X(map) \
    X(fit) \
    X(run) \
    X(put) \
    X(get) \
    X(names) \
    X(rm) \
    X(cache) \
    X(replay) \
    X(bench) \
    X(revoke) \
    X(trim) \
    X(drain) \
    X(init) \
    X(token) \
    X(demo) \
    X(completion)

#define DECLARE_COMMAND(name) extern const struct command name##_command;
COMMANDS(DECLARE_COMMAND)

#define COMMAND_ADDRESS(name) &name##_command,
const struct command *const commands[] = {COMMANDS(COMMAND_ADDRESS) NULL};

const struct command *command_find(const char *name)
{
    for (size_t i = 0; commands[i]; i++)
        if (strcmp(name, commands[i]->name) == 0)
            return commands[i];
    return NULL;
}
