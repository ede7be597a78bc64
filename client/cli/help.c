#include "client/cli/help.h"

#include "client/cli/command_table.h"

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

/* `name_help` may be NULL. */
static void print_flags(FILE *stream, uint64_t shown, const char *name_help)
{
    (void)fputs("\nFlags:\n", stream);
    for (enum flag flag = 0; flag < FLAG_KINDS; flag++) {
        if (!has_flag(shown, flag))
            continue;
        const char *help = flags[flag].help;
        if (flag == FLAG_NAME && name_help)
            help = name_help;
        int width = fprintf(stream, " ");
        width += print_flag(stream, &flags[flag]);
        print_explanation(stream, width, help);
    }
}

static void print_exit_statuses(FILE *stream)
{
    (void)fputs("\nExit status: 0 done; 1 failed, or only some servers answered; 2 wrong usage;\n"
                "3 no server reached.\n",
                stream);
}

void help_print_program(FILE *stream)
{
    (void)fputs("gpupool shows and uses the GPU memory that gpupoold serves.\n\n"
                "Example: gpupool stats --server gpu-1:7411 --server gpu-2:7411\n\nCommands:\n",
                stream);
    for (size_t i = 0; commands[i]; i++) {
        int width = fprintf(stream, "  %s", commands[i]->name);
        width += print_operands(stream, commands[i]);
        print_explanation(stream, width, commands[i]->summary);
    }
    print_flags(stream, COMMON_FLAGS | TAKES(VERSION), NULL);
    (void)fputs("\ngpupool COMMAND --help lists a command's own flags. Without --server, the\n"
                "servers are those of GPUPOOL_SERVERS. Credentials come from GPUPOOL_TOKEN or\n"
                "GPUPOOL_TOKEN_FILE, and GPUPOOL_TLS_CA, GPUPOOL_TLS_CERT and GPUPOOL_TLS_KEY.\n",
                stream);
    print_exit_statuses(stream);
}

static void print_usage(FILE *stream, const struct command *command)
{
    (void)fprintf(stream, "gpupool %s", command->name);
    if (!command->takes_command)
        print_operands(stream, command);
    for (enum flag flag = 0; flag < FLAG_KINDS; flag++)
        if (has_flag(command->needed_flags, flag))
            print_flag(stream, &flags[flag]);
    (void)fputs(" [FLAGS]", stream);
    if (command->takes_command)
        (void)fputs(" -- COMMAND...", stream);
    (void)fprintf(stream, ": %s.\n", command->summary);
}

void help_print_command(FILE *stream, const struct command *command)
{
    print_usage(stream, command);
    if (command->details)
        (void)fprintf(stream, "\n%s\n", command->details);
    print_flags(stream, COMMON_FLAGS | command->flags | command->needed_flags, command->name_help);
    print_exit_statuses(stream);
}
