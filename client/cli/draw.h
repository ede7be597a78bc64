/* Progress bars and charts for the terminal. */
#pragma once

#include <stdio.h>

#include "common/units.h"

/* A bar on stderr, shown only on a terminal. All zero is one that has not been drawn. */
struct progress {
    uint64_t drawn_at, started_at;
};

void progress_update(struct progress *progress, uint64_t done, uint64_t total, const char *unit);
/* `total` is 0 where it is not known. */
void progress_copy(struct progress *progress, uint64_t done_bytes, uint64_t total_bytes);
void progress_clear(struct progress *progress);

enum { CHART_COLUMNS = 60 };

/* Two series on stdout, the first drawn in front of the second. */
void draw_chart(const uint64_t *front, const uint64_t *back, size_t count, const char *front_name,
                const char *back_name);

/* The first of the two if the terminal takes UTF-8. */
const char *glyph(const char *unicode, const char *ascii);

/* An escape that sets colour `code`, or "" where colour is not wanted. "0" resets it. */
struct formatted colour(const char *code);

/* The terminal's size; 80 by 24 where stdout is not one. */
struct screen {
    int columns, rows;
};
struct screen screen_size(void);

/* Prints text safely, cut to a number of columns, and returns how many it took. */
int print_cut(FILE *stream, const char *text, int columns);
