/* What a call shows of who made it. Each transport reads that in its own way, and only on demand,
 * so that a daemon without tenants pays nothing for it. */
#pragma once

#include <stddef.h>

/* From the peer, so without a NUL at the end and perhaps with one inside. */
struct peer_text {
    const char *bytes;
    size_t size;
};

enum security { SECURITY_PLAIN, SECURITY_TLS, SECURITY_TLS_WITH_CERTIFICATE };

struct certificate_visitor {
    void (*visit_name)(void *state, struct peer_text name);
    void *state;
};

struct evidence_ops {
    /* It should be "Bearer TOKEN". Its bytes are NULL if the call has none. */
    struct peer_text (*authorization)(const void *call);
    /* Also shows the visitor each name of a verified client certificate. */
    enum security (*security)(const void *call, struct certificate_visitor visitor);
};

struct evidence {
    const struct evidence_ops *ops;
    const void *call;
};
