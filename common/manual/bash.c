/* Completions for bash. They do not need the package bash-completion. */
#include "common/manual/formats.h"

static void print_action(const char *value)
{
    switch (completion_of(value)) {
    case COMPLETE_WORDS:
        printf("words='");
        print_words(value);
        printf("'");
        break;
    case COMPLETE_FILE:
    case COMPLETE_COMMAND:
        printf("compopt -o default");
        break;
    case COMPLETE_FOLDER:
        printf("compopt -o dirnames");
        break;
    case COMPLETE_NOTHING:
        break;
    }
}

static void print_commands(const struct manual *program, const char *separator)
{
    for (const struct manual *command = program->commands; command->name; command++)
        printf("%s%s", command == program->commands ? "" : separator, command->name);
}

static void print_case(const char *pattern, const struct manual *manual)
{
    printf("    %s)\n        case $previous,$word in\n", pattern);
    for (const struct manual_flag *flag = manual->flags; flag->name; flag++) {
        if (!flag->value_name)
            continue;
        printf("        --%s,*) ", flag->name);
        print_action(value_of(flag));
        printf(" ;;\n");
    }
    if (completion_of(manual->operand) == COMPLETE_COMMAND)
        printf("        --,*) words=$(compgen -c -- \"$word\"); compopt -o default ;;\n");
    printf("        *,-*) [ -n \"$has_ended\" ] || words='");
    for (const struct manual_flag *flag = manual->flags; flag->name; flag++)
        printf(" --%s", flag->name);
    printf("' ;;\n        *) ");
    if (manual->commands) {
        printf("words='");
        print_commands(manual, " ");
        printf("'");
    }
    print_action(manual->operand);
    printf(" ;;\n        esac ;;\n");
}

void manual_print_bash(const struct manual *program)
{
    printf("_%s() {\n"
           "    local word=$2 previous=$3 command= has_ended= words= earlier IFS=$' \\t\\n'\n"
           "    [ \"$previous\" != = ] || previous=${COMP_WORDS[COMP_CWORD - 2]}\n"
           "    for earlier in \"${COMP_WORDS[@]:1:COMP_CWORD - 1}\"; do\n"
           "        case $earlier in\n"
           "        --) has_ended=1 ;;\n",
           program->name);
    if (program->commands) {
        printf("        ");
        print_commands(program, "|");
        printf(") command=${command:-$earlier} ;;\n");
    }
    printf("        esac\n    done\n    case $command in\n");
    for (const struct manual *command = program->commands; command && command->name; command++)
        print_case(command->name, command);
    print_case("*", program);
    printf("    esac\n"
           "    mapfile -t COMPREPLY < <(compgen -W '$words' -- \"$word\")\n"
           "}\n"
           "complete -F _%s %s\n",
           program->name, program->name);
}
