#include "common/flags.h"

#include <string.h>

static int index_of(const struct option *table, const char *name, size_t length)
{
    for (int i = 0; table[i].name; i++)
        if (strlen(table[i].name) == length && strncmp(table[i].name, name, length) == 0)
            return i;
    return -1;
}

void flags_fill_table(const struct manual_flag *flags, struct option *out)
{
    int i = 0;
    for (; flags[i].name; i++) {
        int argument = flags[i].value_name ? required_argument : no_argument;
        out[i] = (struct option){flags[i].name, argument, NULL, FIRST_FLAG + i};
    }
    out[i] = (struct option){0};
}

gpupool_error *flags_next(int argc, char **argv, const struct option *table, int *out_index)
{
    opterr = 0;
    optarg = NULL;
    int found = getopt_long(argc, argv, ":h", table, NULL);
    if (found == -1) {
        *out_index = -1;
        return NULL;
    }
    if (found == 'h') {
        *out_index = index_of(table, "help", strlen("help"));
        return NULL;
    }
    if (found == '?' && optopt && optopt < FIRST_FLAG)
        return error_new(STATUS_INVALID_ARGUMENT, "unknown flag -%c", optopt);

    /* getopt takes abbreviations, so the flag is looked up again as it was written. */
    const char *word = argv[optind - 1];
    bool has_separate_value = optarg == word;
    if (has_separate_value)
        word = argv[optind - 2];
    int length = (int)strcspn(word, "=");
    *out_index = index_of(table, word + strlen("--"), (size_t)length - strlen("--"));
    if (*out_index < 0)
        return error_new(STATUS_INVALID_ARGUMENT, "unknown flag %.*s", length, word);
    if (found == ':')
        return error_new(STATUS_INVALID_ARGUMENT, "%.*s needs a value", length, word);
    if (found < FIRST_FLAG)
        return error_new(STATUS_INVALID_ARGUMENT, "%.*s takes no value", length, word);
    return NULL;
}
