/* Recognises, in a fan-out of ListDevices, the daemons that have come back at another address. */
#pragma once

#include "client/src/fleet/fanout.h"

/* With the lock held. It moves their servers there, and gives them those answers. */
void moved_follow(struct fanout *fanout);
