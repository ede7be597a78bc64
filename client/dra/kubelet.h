/* The two sockets by which the kubelet finds and calls the driver. For the main thread. */
#pragma once

#include "client/dra/kubelet_calls.h"
#include "client/dra/slices.h"
#include "common/service/socket_files.h"

struct kubelet {
    const struct options *options;
    struct socket_place place;
    struct socket_file service, registration;
    struct rpc_server *server;
    struct rpc_connections connections;
    struct kubelet_calls *calls;
    struct slices *slices;
};

/* Takes the driver's folder, so that no second driver works in it. */
gpupool_error *kubelet_open(struct kubelet *kubelet, const struct options *options);

gpupool_error *kubelet_start(struct kubelet *kubelet, struct node *node, struct slices *slices,
                             struct survey *survey);

/* To be called regularly. It makes a socket again that has been removed. */
gpupool_error *kubelet_tend(struct kubelet *kubelet);

/* Gives the calls that are under way a moment to finish. */
void kubelet_stop(struct kubelet *kubelet);
