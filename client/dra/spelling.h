/* How Kubernetes spells names and quantities. What passes these checks is safe in a path or a URL.
 */
#pragma once

#include "common/units.h"

/* Each has room for the NUL. */
enum { UID_BYTES = 37, LABEL_BYTES = 64, SUBDOMAIN_BYTES = 254 };

/* These take NULL. */
bool is_uid(const char *text);
bool is_dns_label(const char *text);
bool is_dns_subdomain(const char *text);

/* The name under which the device with this UUID is published. */
struct label {
    char text[LABEL_BYTES];
};
struct label device_label(const char *uuid);

/* A positive number of bytes in the API server's canonical form: 9538Mi, 10G or 1e9. Takes NULL. */
bool quantity_parse(const char *text, uint64_t *out_bytes);
struct formatted quantity_format(uint64_t bytes);
