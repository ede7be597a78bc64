/* Reads the journal that an earlier daemon has left, without changing it. */
#pragma once

#include <sys/uio.h>

#include "common/error.h"
#include "server/journal/records.h"

/* No heap is larger than this, and so no allocation. */
#define MAX_SAVED_BYTES (2 * TIB)

/* It is at least as long as the struct of its kind. */
struct saved_record {
    const void *bytes;
    size_t size;
};

struct saved_list {
    struct saved_record *items; /* In no order. */
    size_t count, capacity;
};

struct saved {
    struct summary summary;
    struct saved_list lists[RECORD_KINDS];
    const struct stored_device *device;
    const char *uuid;
    struct iovec mappings[]; /* Of the file's regions. */
};

/* The error is INVALID_ARGUMENT for one that is damaged or too new, and NOT_FOUND for one that was
 * abandoned. */
gpupool_error *saved_open(int descriptor, struct saved **out);
/* Takes NULL. */
void saved_close(struct saved *saved);

/* For a journal whose records cannot be true. */
#define saved_damage(fault) error_new(STATUS_INVALID_ARGUMENT, "the journal is damaged: %s", fault)

/* What follows a record's struct. Once it has been overrun, it gives only empty things. */
struct record_tail {
    const char *next, *end;
    bool is_overrun;
};

struct record_tail record_tail_of(struct saved_record record, size_t struct_bytes);
/* NULL if the record is too short. */
const void *record_take_bytes(struct record_tail *tail, size_t size);
const char *record_take_text(struct record_tail *tail, size_t most_bytes);
