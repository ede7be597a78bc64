/* How a command describes itself. Each file in commands/ defines one NAME_command, and
 * command_table.c lists them. */
#pragma once

#include "client/cli/support/context.h"
#include "client/cli/support/flags.h"

enum { MAX_OPERANDS = 2 };

struct command {
    const char *name;

    /* The help. */
    const char *summary;   /* One line, for the list of commands. */
    const char *details;   /* Optional: more, for the command's own help. */
    const char *name_help; /* Optional: what --name means here, if not the name of a device. */

    /* The command line. */
    uint64_t flags;                         /* Those that it may be given, besides COMMON_FLAGS. */
    uint64_t needed_flags;                  /* Those that it must be given. */
    const char *operands[MAX_OPERANDS + 1]; /* Their names. */
    bool takes_any_count;                   /* Its one operand may be repeated, or left out. */
    bool takes_command;         /* The words from its first operand on belong to another program. */
    bool takes_no_common_flags; /* Apart from --help. */
    const char *completion; /* Optional: what a shell offers as an operand, as in struct manual. */

    /* The steps, in the order in which main takes them. Only `run` is required. */

    /* Checks the options, and may complete them. An error means wrong usage. */
    gpupool_error *(*check)(struct options *options);
    /* The program still has only one thread here, so this may fork or set variables. */
    void (*before_connecting)(void);
    /* Unless this is set, main connects now. */
    bool needs_no_server;
    /* Starts with output_begin. It returns the exit status, which output_end gives. */
    int (*run)(struct cli *cli);
};

/* All that it may be given. */
static inline uint64_t command_flags(const struct command *command)
{
    uint64_t common = command->takes_no_common_flags ? TAKES(HELP) : COMMON_FLAGS;
    return common | command->flags | command->needed_flags;
}
