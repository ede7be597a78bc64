#include "client/cli/arguments.h"

#include <stdlib.h>
#include <string.h>

#include "common/flags.h"

#define DEFAULT_GRACE (10 * SECOND)

struct parser {
    struct cli *cli;
    struct invocation *invocation;
    bool follows_host; /* A word here is one more value of --host. */
    bool has_loose_host;
    bool has_ended_flags;
};

void words_add(struct words *words, char *word)
{
    words->items = or_exit(reallocarray(words->items, words->count + 2, sizeof word));
    words->items[words->count++] = word;
    words->items[words->count] = NULL;
}

static gpupool_error *read_word(struct parser *parser, char *word)
{
    struct invocation *invocation = parser->invocation;
    if (invocation->command) {
        words_add(parser->follows_host ? &parser->cli->hosts : &parser->cli->operands, word);
        parser->has_loose_host |= parser->follows_host;
        parser->has_ended_flags |= invocation->command->takes_command;
        return NULL;
    }
    parser->follows_host = false;
    if (strcmp(word, "help") == 0)
        invocation->given |= TAKES(HELP);
    else if (!(invocation->command = command_find(word)))
        return error_new(STATUS_INVALID_ARGUMENT, "unknown command \"%s\"", word);
    return NULL;
}

static gpupool_error *read_flag(struct parser *parser, int argc, char **argv)
{
    struct option table[FLAG_KINDS + 1] = {{0}};
    int found;
    for (int i = 0; i < FLAG_KINDS; i++)
        table[i] =
            (struct option){flags[i].name, flags[i].value_name != NULL, NULL, FIRST_FLAG + i};
    TRY(flags_next(argc, argv, table, &found));
    const struct flag_info *flag = &flags[found];
    parser->invocation->given |= UINT64_C(1) << found;
    parser->follows_host = found == FLAG_HOST;
    parser->has_loose_host &= !parser->follows_host;
    if (!flag->set)
        return NULL;
    return error_wrap(flag->set((char *)parser->cli + flag->offset, optarg), "--%s", flag->name);
}

/* getopt is shown only the flags, since a word's place matters and it would move them. */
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
    for (unsigned i = 0; i < FLAG_KINDS; i++)
        if ((given & ~(COMMON_FLAGS | command->flags | command->needed_flags)) >> i & 1)
            return error_new(STATUS_INVALID_ARGUMENT, "%s does not take --%s", command->name,
                             flags[i].name);
    for (unsigned i = 0; i < FLAG_KINDS; i++)
        if ((command->needed_flags & ~given) >> i & 1)
            return error_new(STATUS_INVALID_ARGUMENT, "%s needs --%s %s", command->name,
                             flags[i].name, flags[i].value_name);
    return NULL;
}

static gpupool_error *check_operands(const struct command *command, const struct words *operands)
{
    size_t count = 0;
    for (; command->operands[count]; count++)
        if (count == operands->count || !*operands->items[count])
            return error_new(STATUS_INVALID_ARGUMENT, "%s needs a %s", command->name,
                             command->operands[count]);
    if (operands->count > count && !command->takes_command)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"",
                         operands->items[count]);
    return NULL;
}

gpupool_error *arguments_parse(int argc, char **argv, struct cli *cli, struct invocation *out)
{
    struct parser parser = {.cli = cli, .invocation = out};
    cli->quota_bytes = GPUPOOL_UNLIMITED;
    cli->grace = DEFAULT_GRACE;
    TRY(read_all(&parser, argc, argv));
    if (!out->command || out->given & (TAKES(HELP) | TAKES(VERSION)))
        return NULL;
    /* As in "init --host NAME DIR". */
    if (parser.has_loose_host && cli->operands.count == 0)
        words_add(&cli->operands, cli->hosts.items[--cli->hosts.count]);
    TRY(check_flags(out->command, out->given));
    TRY(check_operands(out->command, &cli->operands));
    return out->command->check ? out->command->check(cli) : NULL;
}

void arguments_free(struct cli *cli)
{
    free(cli->operands.items);
    free(cli->hosts.items);
    free(cli->servers);
}
