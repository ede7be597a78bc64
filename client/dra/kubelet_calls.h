/* Answers the kubelet's calls about claims, one at a time and in the order of their arrival. */
#pragma once

#include "client/dra/survey.h"
#include "common/rpc/server.h"
#include "kubelet.pb-c.h"

struct kubelet_calls;

gpupool_error *kubelet_calls_start(struct node *node, struct survey *survey,
                                   struct kubelet_calls **out);

/* These take the call, and do not block. */
void kubelet_calls_prepare(struct kubelet_calls *calls, struct rpc_call *call,
                           const Kubelet__Claims *request);
void kubelet_calls_unprepare(struct kubelet_calls *calls, struct rpc_call *call,
                             const Kubelet__Claims *request);
