/* What the terminal can show: its size, colours and characters. */
#pragma once

#include <stdio.h>

#include "common/units.h"

/* The terminal's size, or 80 by 24 where stdout is not a terminal. */
struct screen {
    int columns, rows;
};
struct screen screen_size(void);

/* Whether stdout is a terminal that understands escape sequences. */
bool has_capable_terminal(void);

/* The first of the two if the terminal takes UTF-8, and otherwise the second. */
const char *glyph(const char *unicode, const char *ascii);

/* Colours that can be told apart with each kind of colour blindness, after Okabe and Ito. */
#define BLUE "38;5;26"
#define ORANGE "38;5;220"
#define SKY "38;5;117"
#define VERMILION "38;5;166"
#define PINK "38;5;175"
#define GREY "90"
#define DEFAULT_COLOUR "39"
#define BOLD "1"
#define RESET "0"

/* The escape sequence that sets one of those, or "" where colour is not wanted. */
struct formatted colour(const char *code);

enum { ANY_WIDTH = INT32_MAX };

/* Prints text with its control characters escaped, cut to a number of columns. */
void print_cut(FILE *stream, const char *text, int columns);
