#include "client/cli/arguments.h"

#include <string.h>

#include "client/cli/command_table.h"
#include "common/base.h"
#include "common/flags.h"

struct parser {
    struct options *options;
    struct invocation *invocation;
    bool follows_host;   /* A word that comes now is one more value of --host. */
    bool has_extra_host; /* The last of the hosts was such a word. */
    bool has_ended_flags;
};

static gpupool_error *read_command_name(struct parser *parser, const char *word)
{
    struct invocation *invocation = parser->invocation;
    parser->follows_host = false;
    if (strcmp(word, "help") == 0) {
        invocation->given_flags |= TAKES(HELP);
        return NULL;
    }
    invocation->command = command_find(word);
    if (!invocation->command)
        return error_new(STATUS_INVALID_ARGUMENT, "unknown command \"%s\"", word);
    return NULL;
}

static gpupool_error *read_word(struct parser *parser, char *word)
{
    const struct command *command = parser->invocation->command;
    if (!command)
        return read_command_name(parser, word);
    if (parser->follows_host) {
        words_add(&parser->options->hosts, word);
        parser->has_extra_host = true;
    } else {
        words_add(&parser->options->operands, word);
    }
    if (command->takes_command)
        parser->has_ended_flags = true;
    return NULL;
}

static gpupool_error *read_flag(struct parser *parser, int argc, char **argv)
{
    struct option table[FLAG_KINDS + 1] = {{0}};
    for (int i = 0; i < FLAG_KINDS; i++) {
        int has_arg = flags[i].value_name ? required_argument : no_argument;
        table[i] = (struct option){flags[i].name, has_arg, NULL, FIRST_FLAG + i};
    }
    int found;
    TRY(flags_next(argc, argv, table, &found));
    INVARIANT(found >= 0 && found < FLAG_KINDS);

    const struct flag_info *flag = &flags[found];
    parser->invocation->given_flags |= UINT64_C(1) << found;
    parser->follows_host = found == FLAG_HOST;
    if (parser->follows_host)
        parser->has_extra_host = false;
    if (!flag->set)
        return NULL;
    return error_wrap(flag->set((char *)parser->options + flag->offset, optarg), "--%s",
                      flag->name);
}

/* getopt is shown only the flags. It would move the other words, and their order matters. */
static gpupool_error *read_all(struct parser *parser, int argc, char **argv)
{
    while (optind < argc) {
        const char *next = argv[optind];
        if (parser->has_ended_flags || next[0] != '-' || !next[1]) {
            TRY(read_word(parser, argv[optind++]));
        } else if (strcmp(next, "--") == 0) {
            parser->has_ended_flags = true;
            parser->follows_host = false;
            optind++;
        } else {
            TRY(read_flag(parser, argc, argv));
        }
    }
    return NULL;
}

static gpupool_error *check_flags(const struct command *command, uint64_t given)
{
    uint64_t allowed = command_flags(command);
    for (enum flag flag = 0; flag < FLAG_KINDS; flag++)
        if (has_flag(given, flag) && !has_flag(allowed, flag))
            return error_new(STATUS_INVALID_ARGUMENT, "%s does not take --%s", command->name,
                             flags[flag].name);
    for (enum flag flag = 0; flag < FLAG_KINDS; flag++)
        if (has_flag(command->needed_flags, flag) && !has_flag(given, flag))
            return error_new(STATUS_INVALID_ARGUMENT, "%s needs --%s %s", command->name,
                             flags[flag].name, flags[flag].value_name);
    return NULL;
}

static gpupool_error *check_operands(const struct command *command, const struct words *operands)
{
    size_t count = 0;
    if (command->takes_any_count)
        return NULL;
    for (; command->operands[count]; count++)
        if (count == operands->count || !*operands->items[count])
            return error_new(STATUS_INVALID_ARGUMENT, "%s needs a %s", command->name,
                             command->operands[count]);
    if (operands->count > count && !command->takes_command)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"",
                         operands->items[count]);
    return NULL;
}

gpupool_error *arguments_parse(int argc, char **argv, struct options *options,
                               struct invocation *out)
{
    struct parser parser = {.options = options, .invocation = out};
    *options = options_default();
    *out = (struct invocation){0};
    TRY(read_all(&parser, argc, argv));
    if (!out->command || out->given_flags & (TAKES(HELP) | TAKES(VERSION)))
        return NULL;

    /* In "init --host NAME DIR", the last word is the operand after all. */
    if (parser.has_extra_host && options->operands.count == 0) {
        SUBTRACT(options->hosts.count, 1);
        words_add(&options->operands, options->hosts.items[options->hosts.count]);
    }
    TRY(check_flags(out->command, out->given_flags));
    TRY(check_operands(out->command, &options->operands));
    if (out->command->check)
        TRY(out->command->check(options));
    return NULL;
}
