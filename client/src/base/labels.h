/* The labels that go on a lease. */
#pragma once

#include <gpupool/gpupool.h>

#include "common/error.h"
#include "common/limits.h"
#include "common/messages.h"

/* The library's own labels, and those of GPUPOOL_LABELS. The caller frees *out with free(), even
 * after a failure. */
struct own_labels;
gpupool_error *own_labels_new(struct own_labels **out);

/* As an AcquireLease request takes them. */
struct label_list {
    size_t count;
    Gpupool__V1__AcquireLeaseRequest__LabelsEntry entries[MAX_LABELS], *list[MAX_LABELS];
};

/* The caller's labels win over the environment's, and those over the library's own. */
gpupool_error *labels_merge(const struct own_labels *own, const gpupool_label *given,
                            size_t given_count, struct label_list *out);
