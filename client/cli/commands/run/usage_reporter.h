/* Measures through NVML what the job uses of its GPUs, and reports that to the server of each
 * lease, once a second.
 *
 * It has a thread of its own, so that a slow driver or server holds up no signal. A process has
 * only one reporter. */
#pragma once

#include <gpupool/gpupool.h>
#include <stdbool.h>
#include <stdint.h>

/* Before the start, for each lease on a GPU of this host. */
void usage_reporter_add(gpupool_lease *lease, const char *uuid);

/* Call it once the job has started. The reporter warns of an overrun on stderr. With `stops_job` it
 * also warns of whatever keeps it from noticing one. */
void usage_reporter_start(uint64_t reserve_bytes, bool stops_job);

bool usage_reporter_has_seen_overrun(void);

/* After this it touches no lease. */
void usage_reporter_stop(void);
