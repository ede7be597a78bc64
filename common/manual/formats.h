/* The printers behind manual_print, and what they share. */
#pragma once

#include <stdio.h>
#include <string.h>

#include "common/manual/manual.h"

void manual_print_man(const struct manual *program);
void manual_print_bash(const struct manual *program);
void manual_print_zsh(const struct manual *program);
void manual_print_fish(const struct manual *program);

enum completion {
    COMPLETE_NOTHING,
    COMPLETE_WORDS,
    COMPLETE_FILE,
    COMPLETE_FOLDER,
    COMPLETE_COMMAND
};

static inline const char *value_of(const struct manual_flag *flag)
{
    return flag->choices ? flag->choices : flag->value_name;
}

static inline enum completion completion_of(const char *value)
{
    if (!value)
        return COMPLETE_NOTHING;
    if (strcmp(value, "FILE") == 0)
        return COMPLETE_FILE;
    if (strcmp(value, "FOLDER") == 0)
        return COMPLETE_FOLDER;
    if (strcmp(value, "COMMAND") == 0)
        return COMPLETE_COMMAND;
    bool is_literal = !value[strspn(value, "abcdefghijklmnopqrstuvwxyz_|")];
    return is_literal ? COMPLETE_WORDS : COMPLETE_NOTHING;
}

/* a|b|c as a b c. */
static inline void print_words(const char *choices)
{
    for (; *choices; choices++)
        putchar(*choices == '|' ? ' ' : *choices);
}

/* On one line, for use in single quotes. A backslash goes before each character of `special`. */
static inline void print_quoted(const char *text, const char *special)
{
    for (; *text; text++) {
        if (*text == '\'')
            printf("'\\''");
        else if (strchr(special, *text))
            printf("\\%c", *text);
        else
            putchar(*text == '\n' ? ' ' : *text);
    }
}
