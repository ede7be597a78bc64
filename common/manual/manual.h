/* A program's command line as data, from which come its help, its man page and its completions. */
#pragma once

#include <stdbool.h>

#include "common/error.h"

/* A list of flags or of commands ends with one that has no name. */
struct manual_flag {
    const char *name;
    const char *value_name; /* NULL for a switch. FILE, FOLDER and a|b|c are completed. */
    const char *help;
    const char *choices; /* Optional: a|b|c, where the value's name does not list them. */
};

/* A program, or one of its commands. In `details`, a line that starts with a space is an example.
 */
struct manual {
    const char *name, *summary;
    const char *usage;   /* What follows the name. */
    const char *details; /* Optional. */
    const struct manual_flag *flags;
    const char *operand; /* Optional: what to complete, as for a flag's value, or COMMAND. */

    /* Only for a program. */
    const struct manual *commands; /* Optional. */
    const char *notes;             /* Optional. */
    const char *exit_statuses;
};

enum manual_format { MANUAL_HELP, MANUAL_MAN, MANUAL_BASH, MANUAL_ZSH, MANUAL_FISH };

/* Every program has the flag --generate. */
#define MANUAL_SHELLS "bash|zsh|fish"
#define MANUAL_FORMATS "man|" MANUAL_SHELLS
#define GENERATE_HELP "print the man page, or a shell's completions"

gpupool_error *manual_format_parse(const char *text, enum manual_format *out);

/* Prints to stdout, and gives the exit status. MANUAL_HELP leaves out commands. */
int manual_print(const struct manual *program, enum manual_format format);
