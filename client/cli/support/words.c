#include "client/cli/support/words.h"

#include <stdlib.h>

#include "client/cli/support/or_exit.h"

void words_add(struct words *words, char *word)
{
    words->items = or_exit(reallocarray(words->items, words->count + 2, sizeof word));
    words->items[words->count++] = word;
    words->items[words->count] = NULL;
}

void words_free_all(struct words *words)
{
    for (size_t i = 0; i < words->count; i++)
        free(words->items[i]);
    free(words->items);
    *words = (struct words){0};
}
