/* A list of strings that grows. */
#pragma once

#include <stddef.h>

/* All zero is an empty list. In any other, NULL follows the last item, as exec requires. */
struct words {
    char **items;
    size_t count;
};

/* It keeps the pointer, and does not copy the word. */
void words_add(struct words *words, char *word);

/* For a list whose words all came from malloc: frees them and the list. */
void words_free_all(struct words *words);
