/* What server/device takes from its surroundings: threads, locks, the clocks and the log. Each
 * thread is a coroutine that stops wherever a real one could be overtaken, so the seed decides the
 * order of everything. */
#include <sanitizer/asan_interface.h>
#include <stdarg.h>
#include <stdio.h>
#include <ucontext.h>

#include "common/service/log.h"
#include "server/base/clock.h"
#include "server/base/lease_clock.h"
#include "tests/sim/sim.h"

enum { STACK_BYTES = 256 * 1024 };

struct thread {
    ucontext_t context;
    const void *stack;
    size_t stack_bytes;
    void (*run)(void *);
    void *argument;
    bool is_alive;
    const uv_cond_t *awaited;
    uint64_t wakes_at; /* 0 unless it waits. */
};

static struct thread threads[THREAD_COUNT + 1];
static _Alignas(16) char stacks[THREAD_COUNT][STACK_BYTES];
static size_t current = CLIENTS;
static size_t held_locks;
static bool is_between_jobs;
static uint64_t real_time;
static struct lease_clock lease_clock;

void threads_reset(void)
{
    real_time = 0;
    lease_clock = (struct lease_clock){0};
    is_between_jobs = true;
}

void threads_kill(void)
{
    EXPECT(current == CLIENTS);
    for (size_t i = 0; i < THREAD_COUNT; i++) {
        if (threads[i].is_alive) {
            ASAN_UNPOISON_MEMORY_REGION(stacks[i], STACK_BYTES);
            threads[i] = (struct thread){0};
        }
    }
}

static void note_arrival(void *fake_stack)
{
#ifdef __SANITIZE_ADDRESS__
    bool is_from_clients = current != CLIENTS;
    __sanitizer_finish_switch_fiber(fake_stack, is_from_clients ? &threads[CLIENTS].stack : NULL,
                                    is_from_clients ? &threads[CLIENTS].stack_bytes : NULL);
#else
    (void)fake_stack;
#endif
}

static void switch_to(size_t next)
{
    struct thread *from = &threads[current];
    void *fake_stack = NULL;
    EXPECT(held_locks == 0);
    current = next;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&fake_stack, threads[next].stack, threads[next].stack_bytes);
#endif
    swapcontext(&from->context, &threads[next].context);
    note_arrival(fake_stack);
}

static void enter(void)
{
    note_arrival(NULL);
    for (struct thread *self = &threads[current];; switch_to(CLIENTS)) {
        self->run(self->argument);
        self->is_alive = false;
    }
}

void thread_start(size_t thread, void (*run)(void *), void *argument)
{
    struct thread *self = &threads[thread];
    if (!self->stack) {
        getcontext(&self->context);
        self->stack = self->context.uc_stack.ss_sp = stacks[thread];
        self->stack_bytes = self->context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&self->context, enter, 0);
        /* Or ASan would wipe what it knows of the stack at every switch. */
        self->context.uc_stack = (stack_t){0};
    }
    self->run = run;
    self->argument = argument;
    self->is_alive = true;
    self->wakes_at = 0;
}

bool thread_is_alive(size_t thread)
{
    return threads[thread].is_alive;
}

bool thread_can_run(size_t thread)
{
    return threads[thread].is_alive && threads[thread].wakes_at <= real_time;
}

size_t thread_find_idle_worker(void)
{
    size_t thread = DEVICE_THREAD + 1;
    while (thread < THREAD_COUNT && thread_is_alive(thread))
        thread++;
    return thread;
}

void thread_run(size_t thread)
{
    if (thread == DEVICE_THREAD)
        is_between_jobs = false;
    switch_to(thread);
}

void thread_yield(void)
{
    if (current != CLIENTS)
        switch_to(CLIENTS);
}

size_t thread_current(void)
{
    return current;
}

bool device_is_between_jobs(void)
{
    return is_between_jobs;
}

void device_note_job_done(void)
{
    if (current == DEVICE_THREAD)
        is_between_jobs = true;
}

static pid_t id_of(size_t thread)
{
    return (pid_t)thread + 1;
}

/* With these two, the invariants tell the coroutines apart. */
pid_t fake_thread_id(void) __asm__("__wrap_thread_id");
pid_t fake_thread_id(void)
{
    return id_of(current);
}

pthread_t fake_pthread_self(void) __asm__("__wrap_pthread_self");
pthread_t fake_pthread_self(void)
{
    return (pthread_t)id_of(current);
}

int uv_thread_create(uv_thread_t *tid, uv_thread_cb entry, void *arg)
{
    *tid = (uv_thread_t)id_of(DEVICE_THREAD);
    thread_start(DEVICE_THREAD, entry, arg);
    return 0;
}

int uv_thread_join(uv_thread_t *tid)
{
    (void)tid;
    while (thread_is_alive(DEVICE_THREAD)) {
        EXPECT(thread_can_run(DEVICE_THREAD));
        thread_run(DEVICE_THREAD);
    }
    return 0;
}

/* The simulator starts a worker for each transfer itself. */
gpupool_error *workers_start(struct workers *workers, size_t count)
{
    (void)workers, (void)count;
    return NULL;
}

void workers_stop(struct workers *workers)
{
    (void)workers;
}

/* The owner is recorded where holds_mutex looks for it. */
static void take(uv_mutex_t *mutex)
{
    EXPECT(!mutex->__data.__owner);
    mutex->__data.__owner = id_of(current);
    held_locks++;
}

/* A thread can be overtaken as it asks for the device's lock. None stops with a lock held, so none
 * ever finds one taken. */
void uv_mutex_lock(uv_mutex_t *handle)
{
    if (world.device && handle == &world.device->lock)
        thread_yield();
    take(handle);
}

void uv_mutex_unlock(uv_mutex_t *handle)
{
    EXPECT(holds_mutex(handle));
    handle->__data.__owner = 0;
    held_locks--;
}

static void wait_until(uint64_t time, const uv_cond_t *cond, uv_mutex_t *mutex)
{
    struct thread *self = &threads[current];
    EXPECT(current != CLIENTS);
    uv_mutex_unlock(mutex);
    self->awaited = cond;
    self->wakes_at = time;
    thread_yield();
    self->awaited = NULL;
    self->wakes_at = 0;
    take(mutex);
}

void uv_cond_wait(uv_cond_t *cond, uv_mutex_t *mutex)
{
    wait_until(UINT64_MAX, cond, mutex);
}

/* Only the device's thread waits with a timeout, and only when it has nothing to do. */
int uv_cond_timedwait(uv_cond_t *cond, uv_mutex_t *mutex, uint64_t timeout)
{
    is_between_jobs = true;
    wait_until(real_time + timeout, cond, mutex);
    return 0;
}

void uv_cond_broadcast(uv_cond_t *cond)
{
    for (struct thread *thread = threads; thread < threads + THREAD_COUNT; thread++)
        if (thread->awaited == cond)
            thread->wakes_at = 0;
}

/* No condition that is signalled has more than one waiter. */
void uv_cond_signal(uv_cond_t *cond)
{
    uv_cond_broadcast(cond);
}

int fake_clock_gettime(clockid_t clock, struct timespec *out) __asm__("__wrap_clock_gettime");
int fake_clock_gettime(clockid_t clock, struct timespec *out)
{
    (void)clock;
    *out = (struct timespec){(time_t)(real_time / SECOND), (long)(real_time % SECOND)};
    return 0;
}

uint64_t lease_clock_now(void)
{
    return lease_clock_tick(&lease_clock, real_time);
}

void clock_pass(uint64_t duration, bool is_paused)
{
    for (uint64_t end = real_time + duration; real_time < end; lease_clock_now())
        real_time = is_paused ? end : min_u64(end, real_time + 100 * MILLISECOND);
}

/* The daemon has something to say only when something failed. */
void log_line(enum log_level level, const char *format, ...)
{
    if (level == LOG_LEVEL_INFO || world.is_driver_hung || excuses_since((struct moment){{0}}))
        return;
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fail("the daemon logged: %s", text);
}

void log_event(const char *event, const struct log_field *fields, size_t count)
{
    if (strcmp(event, "name_evicted") != 0)
        return;
    EXPECT(count > 2 && strcmp(fields[0].key, "tenant") == 0 && strcmp(fields[2].key, "name") == 0);
    on_eviction(fields[0].text, fields[2].text);
}
