/* Writes layouts as a web page: page.html, with the layouts as data for its script. */
#pragma once

#include <stdio.h>

#include "client/cli/commands/map/layout.h"

/* A page is its beginning, any number of layouts, and its end. */
void html_begin(FILE *file);
void html_add(FILE *file, const struct layout *layout);
void html_end(FILE *file);
