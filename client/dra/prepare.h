/* What the kubelet asks for. Both can be repeated. */
#pragma once

#include "client/dra/api_server.h"
#include "client/dra/node.h"

struct prepared {
    struct allocation allocation;
    char uuids[MAX_RESULTS][UUID_BYTES]; /* Of each result's device. */
};

/* If it fails, it leaves nothing of a claim that was not prepared before. */
gpupool_error *prepare_claim(struct node *node, struct api_server *api, const struct claim_name *id,
                             struct prepared *out);

gpupool_error *unprepare_claim(struct node *node, const char *uid);
