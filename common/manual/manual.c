#include "common/manual/manual.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base.h"
#include "common/manual/formats.h"

static void print_flag(const struct manual_flag *flag)
{
    printf("  --%s", flag->name);
    if (flag->value_name)
        printf(" %s", flag->value_name);
    printf("\n      ");
    for (const char *at = flag->help; *at; at++) {
        putchar(*at);
        if (*at == '\n')
            printf("      ");
    }
    putchar('\n');
}

static void print_help(const struct manual *program)
{
    printf("%s %s.\n\nUsage: %s %s\n\n", program->name, program->summary, program->name,
           program->usage);
    if (program->details)
        printf("%s\n\n", program->details);
    for (const struct manual_flag *flag = program->flags; flag->name; flag++)
        print_flag(flag);
    if (program->notes)
        printf("\n%s", program->notes);
    printf("\nExit status: %s\n", program->exit_statuses);
}

static const struct {
    const char *name;
    void (*print)(const struct manual *program);
} formats[] = {
    [MANUAL_HELP] = {NULL, print_help},          [MANUAL_MAN] = {"man", manual_print_man},
    [MANUAL_BASH] = {"bash", manual_print_bash}, [MANUAL_ZSH] = {"zsh", manual_print_zsh},
    [MANUAL_FISH] = {"fish", manual_print_fish},
};

gpupool_error *manual_format_parse(const char *text, enum manual_format *out)
{
    for (size_t i = MANUAL_MAN; i < COUNT_OF(formats); i++) {
        if (strcasecmp(text, formats[i].name) == 0) {
            *out = (enum manual_format)i;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not man, bash, zsh or fish", text);
}

int manual_print(const struct manual *program, enum manual_format format)
{
    formats[format].print(program);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return EXIT_SUCCESS;
    (void)fprintf(stderr, "%s: cannot write: %s\n", program->name, strerror(errno));
    return EXIT_FAILURE;
}
