/* The DATA frames of a Write and a Read, whose bytes go between the link and a flow. */
#pragma once

#include "server/direct/peer.h"

/* For a call that has been let in. It moves on to PHASE_WRITING or PHASE_READING. */
void copy_begin(struct peer *peer);

/* For a Write, whether or not it has been let in: its first DATA frame comes next. */
void copy_expect_data(struct peer *peer);
/* Whether any of its bytes are still to come. */
bool copy_expects_data(const struct peer *peer);

/* The steps of those two phases. They finish the call, and so move on to PHASE_RUNNING. */
enum step_result copy_write(struct peer *peer);
enum step_result copy_read(struct peer *peer);

/* The step of PHASE_SKIPPING. */
enum step_result copy_skip(struct peer *peer);
