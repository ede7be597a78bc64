/* The texts of --help, which come from the commands and the table of flags. */
#pragma once

#include "client/cli/support/command.h"

void help_print_program(FILE *stream);
void help_print_command(FILE *stream, const struct command *command);

/* Prints the man page or a shell's completions, and gives the exit status. */
int help_generate(enum manual_format format);
