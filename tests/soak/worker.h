/* A client of processes.py. It takes random steps, keeps a copy of every byte that it has on a
 * server, and exits at the first that differs. It prints each step and each error, and the script
 * judges whether it gave the error a cause. */
#pragma once

#include "tests/programs/gpu.h"

enum { DEVICES = 2, BLOCKS = 6 };

struct block {
    char *pointer; /* NULL if the place is free. */
    uint8_t *bytes;
    size_t size;
    bool is_sealed;
};

/* What the worker has on one device. */
struct site {
    size_t device;
    gpupool_lease *lease, *guest; /* The guest holds what the other has allocated. */
    uint64_t leased_at;
    bool maps_names;  /* A lease holds an allocation either mapped or not. */
    bool is_lost;     /* The leases are to be replaced. */
    bool is_doubtful; /* A call had no answer, so for a while the server may hold more. */
    struct block blocks[BLOCKS];
};

/* ---- worker.c ---- */

extern struct site sites[DEVICES];

uint64_t random_below(uint64_t limit);
/* Takes the error. */
bool succeeded(struct site *site, gpupool_error *error);
/* Likewise, but a refusal with this status is no news. */
bool succeeded_unless(struct site *site, gpupool_status refusal, gpupool_error *error);

/* ---- worker_steps.c ---- */

void take_step(struct site *site);
void forget_block(struct block *block);

/* ---- worker_cache.c ---- */

void take_cache_step(void);
