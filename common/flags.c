#include "common/flags.h"

#include <string.h>

static int index_of(const struct option *table, const char *name, size_t length)
{
    for (int i = 0; table[i].name; i++)
        if (strlen(table[i].name) == length && strncmp(table[i].name, name, length) == 0)
            return i;
    return -1;
}

gpupool_error *flags_next(int argc, char **argv, const struct option *table, int *out_index)
{
    opterr = 0;
    optarg = NULL;
    int found = getopt_long(argc, argv, ":h", table, NULL);
    if (found == -1 || found == 'h') {
        *out_index = found == -1 ? -1 : index_of(table, "help", strlen("help"));
        return NULL;
    }
    if (found == '?' && optopt && optopt < FIRST_FLAG)
        return error_new(STATUS_INVALID_ARGUMENT, "unknown flag -%c", optopt);

    const char *word = argv[optind - 1 - (optarg == argv[optind - 1])];
    int length = (int)strcspn(word, "=");
    if ((*out_index = index_of(table, word + 2, (size_t)length - 2)) < 0)
        return error_new(STATUS_INVALID_ARGUMENT, "unknown flag %.*s", length, word);
    if (found < FIRST_FLAG)
        return error_new(STATUS_INVALID_ARGUMENT,
                         found == ':' ? "%.*s needs a value" : "%.*s takes no value", length, word);
    return NULL;
}
