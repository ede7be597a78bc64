/* Draws a layout in the terminal, as a grid of cells. Each cell shows the letter of the lease that
 * has the most bytes in it. */
#pragma once

#include "client/cli/commands/map/layout.h"

void grid_print(const struct layout *layout);
