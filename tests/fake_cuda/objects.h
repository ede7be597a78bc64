/* The address ranges and handles that this process has been given. */
#pragma once

#include "common/tree.h"
#include "tests/fake_cuda/fake.h"

enum kind { RESERVATION, PLAIN, MANAGED, PINNED, REGISTERED, MAPPING, HANDLE };

/* A range of addresses, or a handle. */
struct object {
    uint64_t start, size;
    enum kind kind;
    struct physical *physical;
    uint32_t readers, writers; /* Access: a bit for each GPU. */
    struct object *view;       /* Where a GPU sees host memory, if it does. */
    struct CUctx_st *context;  /* The one that made a registration. */
    RB_ENTRY(object) link;
};

static inline int compare_objects(const struct object *a, const struct object *b)
{
    return compare_u64(a->start, b->start);
}

RB_HEAD(objects, object);
TREE_DEFINE(objects, object, link, compare_objects)

/* The addresses that the driver has taken from the process: reservations and blocks. */
extern struct objects regions;

/* An object holds a reference to its physical memory. */
struct object *add(struct objects *set, struct object value);
void drop(struct objects *set, struct object *object);

/* The last object that overlaps the range. */
struct object *overlapping(struct objects *set, uint64_t start, uint64_t size);
struct object *exactly(struct objects *set, uint64_t start, enum kind kind);

struct object *add_region(enum kind kind, uint64_t size, uint64_t alignment, int protection);
CUresult drop_region(struct object *region);

void report_leaked(struct objects *set, const char *name);

/* In host.c: the pinned host memory that a GPU sees at this address, or NULL. */
struct object *host_view_at(uint64_t address);
