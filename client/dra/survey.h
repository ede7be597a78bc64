/* Watches the daemon: has the claims audited, and works out what the node can offer. */
#pragma once

#include "client/dra/node.h"
#include "client/dra/slices.h"

struct survey;

gpupool_error *survey_start(struct node *node, struct slices *slices, struct survey **out);

/* Looks at the daemon now, and waits briefly until the slices show any fall of capacity. */
void survey_publish_now(struct survey *survey);
