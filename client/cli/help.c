#include "client/cli/help.h"

#include <stdlib.h>

#include "client/cli/command_table.h"
#include "client/cli/support/strings.h"

#define PROGRAM_FLAGS (COMMON_FLAGS | TAKES(VERSION) | TAKES(GENERATE))

static const struct manual program = {
    .name = "gpupool",
    .summary = "shows and uses the GPU memory that gpupoold serves",
    .usage = "COMMAND [FLAGS]",
    .details = "Example: gpupool stats --server gpu-1:7411 --server gpu-2:7411",
    .notes = "gpupool COMMAND --help lists a command's own flags. Without --server, the\n"
             "servers are those of GPUPOOL_SERVERS. Credentials come from GPUPOOL_TOKEN or\n"
             "GPUPOOL_TOKEN_FILE, and GPUPOOL_TLS_CA, GPUPOOL_TLS_CERT and GPUPOOL_TLS_KEY.",
    .exit_statuses = "0 done; 1 failed, or only some servers answered; 2 wrong usage;\n"
                     "3 no server reached.",
};

/* Where the explanation of a command or a flag starts, if that leaves a gap before it. */
enum { HELP_COLUMN = 24, LEAST_GAP = 2 };

/* This and print_flag give the number of columns that they took. */
static int print_operands(FILE *stream, const struct command *command)
{
    int width = 0;
    for (const char *const *operand = command->operands; *operand; operand++)
        width += fprintf(stream, " %s", *operand);
    return width;
}

static int print_flag(FILE *stream, const struct flag_info *flag)
{
    if (flag->value_name)
        return fprintf(stream, " --%s %s", flag->name, flag->value_name);
    return fprintf(stream, " --%s", flag->name);
}

static void print_explanation(FILE *stream, int used_columns, const char *text)
{
    int gap = HELP_COLUMN - used_columns;
    if (gap < LEAST_GAP)
        gap = LEAST_GAP;
    (void)fprintf(stream, "%*s%s\n", gap, "", text);
}

/* `command` may be NULL. */
static const char *help_of(enum flag flag, const struct command *command)
{
    if (flag == FLAG_NAME && command && command->name_help)
        return command->name_help;
    return flags[flag].help;
}

static uint64_t flags_of(const struct command *command)
{
    return command ? command_flags(command) : PROGRAM_FLAGS;
}

static void print_flags(FILE *stream, const struct command *command)
{
    (void)fputs("\nFlags:\n", stream);
    for (enum flag flag = 0; flag < FLAG_KINDS; flag++) {
        if (!has_flag(flags_of(command), flag))
            continue;
        int width = fprintf(stream, " ");
        width += print_flag(stream, &flags[flag]);
        print_explanation(stream, width, help_of(flag, command));
    }
}

void help_print_program(FILE *stream)
{
    (void)fprintf(stream, "gpupool %s.\n\n%s\n\nCommands:\n", program.summary, program.details);
    for (size_t i = 0; commands[i]; i++) {
        int width = fprintf(stream, "  %s", commands[i]->name);
        width += print_operands(stream, commands[i]);
        print_explanation(stream, width, commands[i]->summary);
    }
    print_flags(stream, NULL);
    (void)fprintf(stream, "\n%s\n\nExit status: %s\n", program.notes, program.exit_statuses);
}

/* What follows the command's name, from malloc. */
static char *usage_of(const struct command *command)
{
    char *usage = NULL;
    for (size_t i = 0; command->operands[i] && !command->takes_command; i++)
        text_join(&usage, " ", "%s", command->operands[i]);
    for (enum flag flag = 0; flag < FLAG_KINDS; flag++)
        if (has_flag(command->needed_flags, flag))
            text_join(&usage, " ", "--%s %s", flags[flag].name, flags[flag].value_name);
    text_join(&usage, " ", "[FLAGS]%s", command->takes_command ? " -- COMMAND..." : "");
    return usage;
}

void help_print_command(FILE *stream, const struct command *command)
{
    char *usage = usage_of(command);
    (void)fprintf(stream, "gpupool %s %s: %s.\n", command->name, usage, command->summary);
    free(usage);
    if (command->details)
        (void)fprintf(stream, "\n%s\n", command->details);
    print_flags(stream, command);
    (void)fprintf(stream, "\nExit status: %s\n", program.exit_statuses);
}

/* From malloc. */
static struct manual_flag *describe_flags(const struct command *command)
{
    struct manual_flag *list = or_exit(calloc(FLAG_KINDS + 1, sizeof *list)), *next = list;
    for (enum flag flag = 0; flag < FLAG_KINDS; flag++)
        if (has_flag(flags_of(command), flag))
            *next++ = (struct manual_flag){flags[flag].name, flags[flag].value_name,
                                           help_of(flag, command), flag_choices[flag]};
    return list;
}

int help_generate(enum manual_format format)
{
    size_t count = 0;
    while (commands[count])
        count++;
    struct manual whole = program, *parts = or_exit(calloc(count + 1, sizeof *parts));
    for (size_t i = 0; i < count; i++)
        parts[i] = (struct manual){.name = commands[i]->name,
                                   .summary = commands[i]->summary,
                                   .usage = usage_of(commands[i]),
                                   .details = commands[i]->details,
                                   .flags = describe_flags(commands[i]),
                                   .operand = commands[i]->completion};
    whole.flags = describe_flags(NULL);
    whole.commands = parts;
    int status = manual_print(&whole, format);
    for (size_t i = 0; i < count; i++) {
        free((void *)parts[i].usage);
        free((void *)parts[i].flags);
    }
    free((void *)whole.flags);
    free(parts);
    return status;
}
