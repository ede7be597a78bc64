/* The findings of gpupool doctor: how one is printed, and the remedy for each kind of error. */
#pragma once

#include "client/cli/support/output.h"

enum result { RESULT_OK, RESULT_SKIPPED, RESULT_WARNING, RESULT_FAILED, RESULT_KINDS };

struct findings {
    struct output *output;
    const char *server, *device; /* What is being checked now. Either may be empty. */
    const char *transport;       /* To that server. It is empty until it is known. */
    size_t counts[RESULT_KINDS];
};

/* Starts the findings about this process, a server or a device. It frees the heading. */
void begin_subject(struct findings *findings, const char *server, const char *device,
                   char *heading);

/* Prints a finding at once. A warning or a failure has a remedy. For the others it may be NULL. */
PRINTF_LIKE(5)
void add_finding(struct findings *findings, const char *check, enum result result,
                 const char *remedy, const char *format, ...);

/* The same for an error, which it frees. The error's status decides the result and the remedy. */
void add_error_finding(struct findings *findings, const char *check, gpupool_error *error);

void print_summary(const struct findings *findings);
