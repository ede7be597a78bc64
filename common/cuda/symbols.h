/* What the loaders of the driver and of NVML share. */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

/* A member that points to the function of that name, typed from the toolkit's header. */
#define SYMBOL_SLOT(name) __typeof__(name) *(name);

/* NULL if it is missing. It is never closed: the driver's threads outlive its last context. */
static inline void *library_open(const char *soname)
{
    return dlopen(soname, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
}

static inline bool library_find(void *library, const char *name, void *slot)
{
    void *symbol = dlsym(library, name);
    memcpy(slot, &symbol, sizeof symbol);
    return symbol != NULL;
}
