/* Completions for fish. */
#include "common/manual/formats.h"

static void print_action(const char *value)
{
    switch (completion_of(value)) {
    case COMPLETE_WORDS:
        printf(" -f -a '");
        print_words(value);
        putchar('\'');
        break;
    case COMPLETE_FILE:
        printf(" -F");
        break;
    case COMPLETE_FOLDER:
        printf(" -f -a '(__fish_complete_directories)'");
        break;
    case COMPLETE_COMMAND:
        printf(" -F -a '(test (commandline -opc)[-1] = --; and __fish_complete_command)'");
        break;
    case COMPLETE_NOTHING:
        printf(" -f");
    }
}

/* `scope` is the program itself, or one of its commands. */
static void begin_rule(const struct manual *program, const struct manual *scope)
{
    printf("complete -c %s", program->name);
    if (scope != program)
        printf(" -n '__%s_command_is %s'", program->name, scope->name);
    else if (program->commands)
        printf(" -n '__%s_command_is none'", program->name);
}

static void end_rule(const char *description)
{
    printf(" -d '");
    print_quoted(description, "\\");
    printf("'\n");
}

static void print_rules(const struct manual *program, const struct manual *scope)
{
    begin_rule(program, scope);
    print_action(scope->operand);
    putchar('\n');
    for (const struct manual_flag *flag = scope->flags; flag->name; flag++) {
        begin_rule(program, scope);
        printf(" -l %s", flag->name);
        if (flag->value_name) {
            printf(" -r");
            print_action(value_of(flag));
        }
        end_rule(flag->help);
    }
}

void manual_print_fish(const struct manual *program)
{
    print_rules(program, program);
    if (!program->commands)
        return;
    printf("function __%s_command_is\n    for word in (commandline -opc)\n        if contains -- "
           "$word",
           program->name);
    for (const struct manual *command = program->commands; command->name; command++)
        printf(" %s", command->name);
    printf("\n            test $word = $argv[1]\n            return\n        end\n    end\n"
           "    test $argv[1] = none\nend\n");
    for (const struct manual *command = program->commands; command->name; command++) {
        begin_rule(program, program);
        printf(" -a %s", command->name);
        end_rule(command->summary);
        print_rules(program, command);
    }
}
