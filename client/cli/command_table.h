/* All the commands. */
#pragma once

#include "client/cli/support/command.h"

/* In the order of the help. NULL follows the last. */
extern const struct command *const commands[];

/* NULL if there is none of that name. */
const struct command *command_find(const char *name);
