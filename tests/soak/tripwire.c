/* Fails and follows the allocations of the code that it is linked with, and no shared library's.
 *
 *   SOAK_FAIL_MALLOC  N fails the Nth allocation, and N+ every one from it on
 *   SOAK_TRACE        a file that gets a line for each allocation and each call of the fake driver:
 *                     its name, and 0 or its failure. At exit it gets "leak CALLER" for each block
 *                     that is left. Once there is a file of that name plus ".over", no more
 *                     allocations fail. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/fake_cuda/machine.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
void *__real_malloc(size_t size), *__wrap_malloc(size_t size);
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);
void *__real_realloc(void *old, size_t size), *__wrap_realloc(void *old, size_t size);
void *__real_reallocarray(void *old, size_t count, size_t size);
void *__wrap_reallocarray(void *old, size_t count, size_t size);
char *__real_strdup(const char *text), *__wrap_strdup(const char *text);
void __real_free(void *block), __wrap_free(void *block);
extern const char __executable_start[];

static int trace = -1;
static char over_path[PATH_MAX];
static uint64_t first_failure, last_failure;
static _Atomic uint64_t call_count;
static _Thread_local bool is_spared;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    uintptr_t block; /* Inverted, so that LeakSanitizer does not take it for a reference. */
    const char *caller;
} live[65536];
static size_t live_count;

__attribute__((constructor)) static void read_settings(void)
{
    const char *path = getenv("SOAK_TRACE"), *when = getenv("SOAK_FAIL_MALLOC");
    char *rest = NULL;
    trace = open(path ? path : "/dev/null", O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (path)
        (void)snprintf(over_path, sizeof over_path, "%s.over", path);
    if (when) {
        first_failure = strtoull(when, &rest, 10);
        last_failure = *rest == '+' ? UINT64_MAX : first_failure;
    }
}

__attribute__((destructor)) static void report_leaks(void)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < live_count; i++)
        (void)dprintf(trace, "leak %#tx\n", live[i].caller - __executable_start);
    pthread_mutex_unlock(&lock);
}

/* A failure is traced by its caller's address, for addr2line. */
static bool must_fail(const char *caller)
{
    if (is_spared)
        return false;
    uint64_t call = ++call_count;
    bool fails = call >= first_failure && call <= last_failure && access(over_path, F_OK) != 0;
    (void)dprintf(trace, "malloc %#tx\n", fails ? caller - __executable_start : 0);
    return fails;
}

static void *remember(void *block, const char *caller)
{
    if (!block)
        return block;
    pthread_mutex_lock(&lock);
    if (live_count == COUNT_OF(live))
        abort();
    live[live_count].block = ~(uintptr_t)block;
    live[live_count++].caller = caller;
    pthread_mutex_unlock(&lock);
    return block;
}

static void forget(const void *block)
{
    pthread_mutex_lock(&lock);
    for (size_t i = live_count; i-- > 0;) {
        if (live[i].block == ~(uintptr_t)block) {
            live[i] = live[--live_count];
            break;
        }
    }
    pthread_mutex_unlock(&lock);
}

#define CALLER ((const char *)__builtin_return_address(0) - 1)
#define WATCHED(call) (must_fail(CALLER) ? NULL : remember(call, CALLER))

void *__wrap_malloc(size_t size)
{
    return WATCHED(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size)
{
    return WATCHED(__real_calloc(count, size));
}

void *__wrap_realloc(void *old, size_t size)
{
    if (must_fail(CALLER))
        return NULL;
    forget(old);
    return remember(__real_realloc(old, size), CALLER);
}

void *__wrap_reallocarray(void *old, size_t count, size_t size)
{
    if (must_fail(CALLER))
        return NULL;
    forget(old);
    return remember(__real_reallocarray(old, count, size), CALLER);
}

char *__wrap_strdup(const char *text)
{
    return WATCHED(__real_strdup(text));
}

void __wrap_free(void *block)
{
    forget(block);
    __real_free(block);
}

#ifdef SWEEPS_THE_DAEMON
const char *__real_ledger_check(void *ledger), *__wrap_ledger_check(void *ledger);

/* A build that recounts its ledger aborts if it cannot, and the sweep wants that recount. */
const char *__wrap_ledger_check(void *ledger)
{
    is_spared = true;
    const char *fault = __real_ledger_check(ledger);
    is_spared = false;
    return fault;
}
#endif
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* The program's definition comes before the fake driver's own, which it calls. */
int faults_inject(const char *function)
{
    int (*inject)(const char *);
    void *machine = dlopen("libfake_machine.so", RTLD_NOW | RTLD_NOLOAD);
    *(void **)&inject = dlsym(machine, "faults_inject");
    int code = inject(function);
    (void)dprintf(trace, "%s %d\n", function, code);
    return code;
}
