/* Completions for zsh, which may be sourced or put in a folder of $fpath. */
#include "common/manual/formats.h"

static void print_action(const char *value)
{
    switch (completion_of(value)) {
    case COMPLETE_WORDS:
        putchar('(');
        print_words(value);
        putchar(')');
        break;
    case COMPLETE_FILE:
        printf("_files");
        break;
    case COMPLETE_FOLDER:
        printf("_files -/");
        break;
    default:
        putchar(' ');
    }
}

/* The caller ends the line. */
static void print_arguments(const struct manual *manual)
{
    /* With -A, the flags after a command are left to that command. */
    printf("_arguments -S%s", manual->commands ? " -A '-*'" : "");
    for (const struct manual_flag *flag = manual->flags; flag->name; flag++) {
        printf(" \\\n            '*--%s%s[", flag->name, flag->value_name ? "=" : "");
        print_quoted(flag->help, "[]\\");
        putchar(']');
        if (flag->value_name) {
            putchar(':');
            print_quoted(flag->value_name, ":");
            putchar(':');
            print_action(value_of(flag));
        }
        putchar('\'');
    }
    if (completion_of(manual->operand) == COMPLETE_COMMAND) {
        printf(" '(-)1:command:_command_names -e' '*:argument:_default'");
    } else if (!manual->commands) {
        printf(" '*:argument:");
        print_action(manual->operand);
        putchar('\'');
    }
}

static void print_commands(const struct manual *program)
{
    printf(" '1:command:->command' '*::argument:->argument' && return\n"
           "    case $state,$words[1] in\n"
           "    command,*)\n"
           "        local -a names=(\n");
    for (const struct manual *command = program->commands; command->name; command++) {
        printf("            '%s:", command->name);
        print_quoted(command->summary, "");
        printf("'\n");
    }
    printf("        )\n        _describe command names ;;\n");
    for (const struct manual *command = program->commands; command->name; command++) {
        printf("    argument,%s)\n        ", command->name);
        print_arguments(command);
        printf(" ;;\n");
    }
    printf("    esac");
}

void manual_print_zsh(const struct manual *program)
{
    const char *name = program->name;
    printf("#compdef %s\n_%s() {\n"
           "    local context state state_descr line\n"
           "    local -A opt_args\n    ",
           name, name);
    print_arguments(program);
    if (program->commands)
        print_commands(program);
    printf("\n}\nif [[ $funcstack[1] == _%s ]]; then _%s \"$@\"; else compdef _%s %s; fi\n", name,
           name, name, name);
}
