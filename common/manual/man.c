/* A man page, in roff. */
#include <ctype.h>

#include "common/base.h"
#include "common/manual/formats.h"

static void print_escaped(const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '-')
            printf("\\-");
        else if (text[i] == '\\')
            printf("\\e");
        else if (text[i] == '\'')
            printf("\\(aq");
        else if (text[i] == '.' && (i == 0 || text[i - 1] == '\n'))
            printf("\\&.");
        else
            putchar(text[i]);
    }
}

static void print_text(const char *text)
{
    print_escaped(text, strlen(text));
}

static void print_paragraphs(const char *text)
{
    while (*text) {
        size_t length = strcspn(text, "\n");
        if (length == 0)
            printf(".PP");
        /* An example is one line, which a reader may copy. */
        if (*text == ' ')
            printf(".nf\n");
        print_escaped(text, length);
        printf("%s\n", *text == ' ' ? "\n.fi" : "");
        text += length + (text[length] == '\n');
    }
}

static void print_flag(const struct manual_flag *flag)
{
    printf(".TP\n\\fB\\-\\-");
    print_text(flag->name);
    printf("\\fR");
    if (flag->value_name) {
        printf(" \\fI");
        print_text(flag->value_name);
        printf("\\fR");
    }
    putchar('\n');
    print_paragraphs(flag->help);
}

static bool has_flag(const struct manual *program, const char *name)
{
    for (const struct manual_flag *flag = program->flags; flag->name; flag++)
        if (strcmp(flag->name, name) == 0)
            return true;
    return false;
}

static void print_command(const struct manual *program, const struct manual *command)
{
    printf(".SS %s %s ", program->name, command->name);
    print_text(command->usage);
    printf("\n%c", toupper(*command->summary));
    print_text(command->summary + 1);
    printf(".\n");
    if (command->details) {
        printf(".PP\n");
        print_paragraphs(command->details);
    }
    for (const struct manual_flag *flag = command->flags; flag->name; flag++)
        if (!has_flag(program, flag->name))
            print_flag(flag);
}

static void print_see_also(const struct manual *program)
{
    static const char *const pages[] = {"gpupool", "gpupoold", "gpupool-vault", "gpupool-dra"};
    const char *separator = ".SH SEE ALSO\n";
    for (size_t i = 0; i < COUNT_OF(pages); i++) {
        if (strcmp(pages[i], program->name) == 0)
            continue;
        printf("%s\\fB", separator);
        print_text(pages[i]);
        printf("\\fR(1)");
        separator = ",\n";
    }
    putchar('\n');
}

/* It has no date, so that a build can be reproduced. */
void manual_print_man(const struct manual *program)
{
    printf(".TH ");
    for (const char *at = program->name; *at; at++)
        putchar(toupper(*at));
    printf(" 1 \"\" \"gpupool " PROJECT_VERSION "\"\n.nh\n.ad l\n.SH NAME\n");
    print_text(program->name);
    printf(" \\- ");
    print_paragraphs(program->summary);
    printf(".SH SYNOPSIS\n.B ");
    print_paragraphs(program->name);
    print_paragraphs(program->usage);
    if (program->details) {
        printf(".SH DESCRIPTION\n");
        print_paragraphs(program->details);
    }
    printf(".SH OPTIONS\n");
    for (const struct manual_flag *flag = program->flags; flag->name; flag++)
        print_flag(flag);
    if (program->commands)
        printf(".SH COMMANDS\n");
    for (const struct manual *command = program->commands; command && command->name; command++)
        print_command(program, command);
    if (program->notes) {
        printf(".SH NOTES\n");
        print_paragraphs(program->notes);
    }
    printf(".SH EXIT STATUS\n");
    print_paragraphs(program->exit_statuses);
    print_see_also(program);
}
