/* Small jobs on text that people typed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

/* Cuts white space from both ends, in place. */
char *text_trim(char *text);

/* Where the text starts, after the mark that Windows puts before UTF-8. */
char *text_skip_byte_order_mark(char *text);

/* The next trimmed, non-empty item of a comma-separated list, or NULL. It cuts up the list. */
char *text_next_item(char **list);

/* Copies as many whole UTF-8 characters as fit, and terminates. */
void text_copy(char *target, size_t size, const char *source);

/* Removes a UTF-8 character that a cut has left incomplete at the end. */
void text_drop_partial_character(char *text);

bool text_is_utf8(const char *text);

/* Prints text so that it cannot move the cursor, start a line or reorder what a terminal shows:
 * control characters and invalid bytes come out as escapes. */
void text_print_safely(FILE *stream, const char *text);

/* The same as a string from malloc, or NULL without memory. */
char *text_escape(const char *text);

/* The same cut to a size for a message, by value. */
struct escaped {
    char text[600];
};
struct escaped text_escaped(const char *text);

/* An environment variable, or NULL if it is unset or blank. */
const char *text_from_environment(const char *name);
