#include "common/service/log.h"

#include <errno.h>
#include <poll.h>
#include <search.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <uv.h>

#include "common/limits.h"
#include "common/service/log_format.h"
#include "common/text.h"

/* Each kind of event may have a burst of lines, and then one in each interval. */
enum { BURST = 100 };
#define EVENT_INTERVAL (100 * MILLISECOND)
#define REPORT_INTERVAL SECOND
#define STUCK_AFTER SECOND

/* Events may fill only part of the queue, which leaves room for the daemon's own lines. */
enum { QUEUE_LINES = 4096, QUEUE_EVENT_LINES = 3072 };

struct kind {
    struct kind_key {
        char event[32], reason[32], tenant[MAX_TENANT_NAME_BYTES + 1];
    } key;
    uint64_t paid_until; /* Each line costs an interval. */
    uint64_t dropped;
    struct kind *next;
};

/* The lock is never held across a write. */
static struct {
    enum log_format format;
    _Atomic bool is_started;
    uv_thread_t writer;
    uv_mutex_t lock;
    uv_cond_t has_work, has_written;

    char *queue[QUEUE_LINES];
    uint64_t queued_count, written_count;
    bool is_stuck, is_stopping;

    void *kind_tree;
    struct kind *kinds;
    struct kind own_lines;
    uint64_t report_at; /* 0 unless something has been dropped. */
} state = {.kinds = &state.own_lines, .own_lines.key.event = "message"};

/* Takes the line. */
static void write_line(char *line)
{
    INVARIANT(!holds_mutex(&state.lock));
    for (const char *at = line; at && *at;) {
        ssize_t count = write(STDERR_FILENO, at, strlen(at));
        if (count >= 0)
            at += count;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            break;
    }
    free(line);
}

/* ---- With the lock held ---- */

static bool enqueue(const struct log_entry *entry, uint64_t room)
{
    INVARIANT(holds_mutex(&state.lock));
    if (state.queued_count - state.written_count >= room)
        return false;
    char *line = log_format_entry(state.format, entry);
    if (!line)
        return false;
    state.queue[state.queued_count++ % QUEUE_LINES] = line;
    uv_cond_signal(&state.has_work);
    return true;
}

static void count_drop(struct kind *kind)
{
    INVARIANT(holds_mutex(&state.lock));
    kind->dropped++;
    if (!state.report_at) {
        state.report_at = monotonic_ns() + REPORT_INTERVAL;
        uv_cond_signal(&state.has_work);
    }
}

static void report_drops(void)
{
    INVARIANT(holds_mutex(&state.lock));
    state.report_at = 0;
    for (struct kind *kind = state.kinds; kind; kind = kind->next) {
        struct log_field fields[4] = {{"kind", kind->key.event, 0}};
        struct log_entry entry = {LOG_LEVEL_WARNING, NULL, "lines_dropped", fields, 1};
        if (kind->key.reason[0])
            fields[entry.field_count++] = (struct log_field){"reason", kind->key.reason, 0};
        if (kind->key.tenant[0])
            fields[entry.field_count++] = (struct log_field){"tenant", kind->key.tenant, 0};
        fields[entry.field_count++] = (struct log_field){"count", NULL, kind->dropped};
        if (kind->dropped && enqueue(&entry, QUEUE_LINES))
            kind->dropped = 0;
        else if (kind->dropped)
            state.report_at = monotonic_ns() + REPORT_INTERVAL;
    }
}

static int compare_kinds(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct kind_key));
}

/* Events, reasons and tenants are all few, so kinds are kept for good. */
static struct kind *kind_of(const struct log_entry *entry)
{
    INVARIANT(holds_mutex(&state.lock));
    struct kind_key key = {0};
    text_copy(key.event, sizeof key.event, entry->event);
    for (size_t i = 0; i < entry->field_count; i++) {
        const struct log_field *field = &entry->fields[i];
        if (field->text && strcmp(field->key, "tenant") == 0)
            text_copy(key.tenant, sizeof key.tenant, field->text);
        if (field->text && strcmp(field->key, "reason") == 0)
            text_copy(key.reason, sizeof key.reason, field->text);
    }
    struct kind **found = tfind(&key, &state.kind_tree, compare_kinds);
    if (found)
        return *found;
    struct kind *kind = malloc(sizeof *kind);
    if (kind)
        *kind = (struct kind){.key = key, .next = state.kinds};
    if (kind && tsearch(kind, &state.kind_tree, compare_kinds)) {
        state.kinds = kind;
        return kind;
    }
    free(kind);
    return &state.own_lines;
}

/* Until all that is queued now has been written. A writer that is too slow for that is not waited
 * for again until it has caught up. */
static void wait_for_writer(void)
{
    INVARIANT(holds_mutex(&state.lock) && !is_on_thread(state.writer));
    uint64_t wanted = state.queued_count, deadline = monotonic_ns() + STUCK_AFTER;
    while (state.written_count < wanted && !state.is_stuck) {
        uint64_t left = subtract_floor(deadline, monotonic_ns());
        if (left)
            uv_cond_timedwait(&state.has_written, &state.lock, left);
        else
            state.is_stuck = true;
    }
}

static void write_queue(void *unused)
{
    (void)unused;
    uv_mutex_lock(&state.lock);
    while (!state.is_stopping) {
        if (state.report_at && monotonic_ns() >= state.report_at)
            report_drops();
        if (state.written_count < state.queued_count) {
            char *line = state.queue[state.written_count % QUEUE_LINES];
            uv_mutex_unlock(&state.lock);
            write_line(line);
            uv_mutex_lock(&state.lock);
            state.written_count++;
            if (state.written_count == state.queued_count)
                state.is_stuck = false;
            uv_cond_broadcast(&state.has_written);
        } else if (state.report_at) {
            uv_cond_timedwait(&state.has_work, &state.lock,
                              subtract_floor(state.report_at, monotonic_ns()));
        } else {
            uv_cond_wait(&state.has_work, &state.lock);
        }
    }
    uv_mutex_unlock(&state.lock);
}

/* ---- The interface ---- */

gpupool_error *log_start(enum log_format format)
{
    INVARIANT(!state.is_started);
    state.format = format;
    uv_mutex_init(&state.lock);
    uv_cond_init(&state.has_work);
    uv_cond_init(&state.has_written);
    if (uv_thread_create(&state.writer, write_queue, NULL) != 0)
        return error_no_thread();
    state.is_started = true;
    return NULL;
}

void log_stop(void)
{
    if (!state.is_started)
        return;
    uv_mutex_lock(&state.lock);
    report_drops();
    wait_for_writer();
    bool is_idle = state.written_count == state.queued_count;
    state.is_stopping = true;
    uv_cond_signal(&state.has_work);
    uv_mutex_unlock(&state.lock);
    if (is_idle)
        uv_thread_join(&state.writer);
    else
        pthread_detach(state.writer);
}

void log_line(enum log_level level, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    struct log_entry entry = {.level = level, .message = text};
    if (!state.is_started) {
        write_line(log_format_entry(state.format, &entry));
        return;
    }
    uv_mutex_lock(&state.lock);
    /* The line may be the last before an exit or an abort. */
    if (enqueue(&entry, QUEUE_LINES))
        wait_for_writer();
    else
        count_drop(&state.own_lines);
    uv_mutex_unlock(&state.lock);
}

void log_event(const char *event, const struct log_field *fields, size_t count)
{
    if (!state.is_started)
        return;
    struct log_entry entry = {LOG_LEVEL_INFO, NULL, event, fields, count};
    uint64_t now = monotonic_ns();
    uv_mutex_lock(&state.lock);
    struct kind *kind = kind_of(&entry);
    uint64_t paid_until = max_u64(kind->paid_until, now) + EVENT_INTERVAL;
    if (paid_until <= now + BURST * EVENT_INTERVAL && enqueue(&entry, QUEUE_EVENT_LINES))
        kind->paid_until = paid_until;
    else
        count_drop(kind);
    uv_mutex_unlock(&state.lock);
}
