/* A claim's three files. Its state is the record, and is made first and removed last. Its token
 * and its CDI file follow from that, and are what its containers get. */
#pragma once

#include "client/dra/claim.h"

#define TOKEN_SUFFIX ".token"
/* A claim's CDI name is DRIVER/claim=UID. */
#define CDI_CLASS "claim"

gpupool_error *claim_files_store(const struct options *options, const struct claim *claim);

/* Gives `take` each stored claim, from malloc. One that cannot be read is logged and left alone. */
gpupool_error *claim_files_load(const struct options *options,
                                void (*take)(void *state, struct claim *claim), void *state);

/* True too if that cannot be told. */
bool claim_files_are_stored(const struct options *options, const char *uid);

/* For a claim whose shares are all held. */
gpupool_error *claim_files_offer(const struct options *options, const struct claim *claim);
bool claim_files_are_offered(const struct options *options, const char *uid);

gpupool_error *claim_files_remove(const struct options *options, const char *uid);
