/* Settings in environment variables. */
#pragma once

#include "common/error.h"

/* Reads 1, true, yes or on, or their opposites. If the variable is unset, *value stays as it is. */
gpupool_error *environment_read_switch(const char *variable, bool *value);
