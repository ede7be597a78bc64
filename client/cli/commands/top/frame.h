/* Draws the lines of one frame of gpupool top. */
#pragma once

#include <gpupool/gpupool.h>
#include <stdbool.h>
#include <stdio.h>

/* The most leases and names that are shown for a device. */
enum { MAX_HOLDER_LINES = 5 };

struct frame {
    /* These last from one frame to the next. */
    bool is_live;              /* It is redrawn on a terminal, so it must fit the screen. */
    int holder_lines;          /* For each device: as many as fitted the screen last time. */
    struct history *histories; /* Each device's active bytes in the earlier frames. */

    /* frame_begin sets these. */
    FILE *stream;
    int columns;
    int line_count, device_count, holder_count; /* Drawn so far. */
};

void frame_begin(struct frame *frame, FILE *stream, int columns);

/* Draws the device's lines, and an empty one. */
void frame_draw_device(struct frame *frame, const gpupool_device_info *device);

void frame_draw_error(struct frame *frame, const char *text);

void frame_forget_histories(struct frame *frame);
