#include "client/cli/support/flags.h"

#include <string.h>

#include "client/cli/support/options.h"
#include "client/cli/support/strings.h"
#include "common/counters.h"
#include "common/gpu_models.h"
#include "common/limits.h"
#include "common/text.h"
#include "common/units.h"

#define HEAP_NAMES "device, pinned, write_combined or managed"

enum { MAX_CAPABILITY = 30 };

static gpupool_error *set_true(void *field, char *value)
{
    (void)value;
    *(bool *)field = true;
    return NULL;
}

/* White space is kept, since it may belong to a path or a name. */
static gpupool_error *set_exact(void *field, char *value)
{
    if (!*value)
        return error_new(STATUS_INVALID_ARGUMENT, "it is empty");
    *(const char **)field = value;
    return NULL;
}

static gpupool_error *set_trimmed(void *field, char *value)
{
    return set_exact(field, text_trim(value));
}

static gpupool_error *add_word(void *field, char *value)
{
    words_add(field, value);
    return NULL;
}

static gpupool_error *add_server(void *field, char *value)
{
    if (!value[strspn(value, " ,")])
        return error_new(STATUS_INVALID_ARGUMENT, "the address is empty");
    text_join(field, ",", "%s", value);
    return NULL;
}

static gpupool_error *set_period(void *field, char *value)
{
    uint64_t *period = field;
    TRY(parse_duration(value, period));
    if (*period < MILLISECOND || *period > MAX_TIMEOUT)
        return error_new(STATUS_INVALID_ARGUMENT, "it must be from 1ms to %s",
                         format_duration(MAX_TIMEOUT).text);
    return NULL;
}

static gpupool_error *set_duration(void *field, char *value)
{
    TRY(parse_duration(value, field));
    *(uint64_t *)field = min_u64(*(uint64_t *)field, MAX_TIMEOUT);
    return NULL;
}

static gpupool_error *set_count(void *field, char *value)
{
    uint64_t *count = field;
    if (!parse_u64(value, count) || *count == 0 || *count > MAX_BATCH_ITEMS)
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not a number from 1 to %d", value,
                         MAX_BATCH_ITEMS);
    return NULL;
}

/* Reads 8.6 or 9, or sm_86 as nvcc writes it. It cuts up the text. */
static bool parse_capability(char *text, uint64_t *major, uint64_t *minor)
{
    if (strncasecmp(text, "sm_", strlen("sm_")) == 0) {
        uint64_t digits = 0;
        if (!parse_u64(text + strlen("sm_"), &digits))
            return false;
        *major = digits / 10;
        *minor = digits % 10;
        return true;
    }
    char *after_dot = text;
    const char *before_dot = strsep(&after_dot, ".");
    *minor = 0;
    return parse_u64(before_dot, major) && (!after_dot || parse_u64(after_dot, minor));
}

/* The limit refuses a bare 86, which would be a version that no device has. */
static gpupool_error *set_capability(void *field, char *value)
{
    char text[16];
    uint64_t major = 0, minor = 0;
    text_copy(text, sizeof text, text_trim(value));
    if (!parse_capability(text, &major, &minor) || major >= MAX_CAPABILITY ||
        minor >= MAX_CAPABILITY)
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not like 8.6 or sm_86", value);
    *(struct capability *)field = (struct capability){(int32_t)major, (int32_t)minor};
    return NULL;
}

static gpupool_error *set_size(void *field, char *value)
{
    return parse_size(value, field);
}

static gpupool_error *set_lease(void *field, char *value)
{
    return parse_lease_id(value, field);
}

/* Finds `value` among the choices, which end with NULL. `in_words` lists them for the error. */
static gpupool_error *choose(char *value, const char *const *choices, const char *in_words,
                             size_t *out_index)
{
    value = text_trim(value);
    for (size_t i = 0; choices[i]; i++) {
        if (strcasecmp(value, choices[i]) == 0) {
            *out_index = i;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not %s", value, in_words);
}

static gpupool_error *set_view(void *field, char *value)
{
    static const char *const views[] = {"clika", "extended", "cal", NULL};
    size_t choice = 0;
    TRY(choose(value, views, "clika, extended or cal", &choice));
    *(enum view *)field = (enum view)(VIEW_CLIKA + choice);
    return NULL;
}

static gpupool_error *set_heap(void *field, char *value)
{
    const char *heaps[HEAP_COUNT + 1] = {NULL};
    size_t choice = 0;
    for (size_t i = 0; i < HEAP_COUNT; i++)
        heaps[i] = heap_name(i);
    for (char *at = value; *at; at++)
        if (*at == '-')
            *at = '_';
    TRY(choose(value, heaps, HEAP_NAMES, &choice));
    *(gpupool_heap *)field = GPUPOOL_HEAP_DEVICE + choice;
    return NULL;
}

static gpupool_error *set_role(void *field, char *value)
{
    static const char *const roles[] = {"observer", "user", "admin", NULL};
    size_t choice = 0;
    TRY(choose(value, roles, "observer, user or admin", &choice));
    *(const char **)field = roles[choice];
    return NULL;
}

static gpupool_error *set_stops(void *field, char *value)
{
    static const char *const choices[] = {"stop", "continue", NULL};
    size_t choice = 0;
    TRY(choose(value, choices, "stop or continue", &choice));
    *(bool *)field = choice == 0;
    return NULL;
}

static gpupool_error *set_gpus(void *field, char *value)
{
    TRY(gpu_models_check(value));
    return set_trimmed(field, value);
}

static gpupool_error *set_format(void *field, char *value)
{
    return manual_format_parse(text_trim(value), field);
}

const char *const flag_choices[FLAG_KINDS] = {
    [FLAG_VIEW] = "clika|extended|cal",  [FLAG_HEAP] = "device|pinned|write_combined|managed",
    [FLAG_ON_LOST] = "stop|continue",    [FLAG_ON_OVERRUN] = "stop|continue",
    [FLAG_ROLE] = "observer|user|admin", [FLAG_GENERATE] = (MANUAL_FORMATS),
};

#define INTO(set, field) set, offsetof(struct options, field)

const struct flag_info flags[FLAG_KINDS] = {
    [FLAG_SERVER] = {"server", "ADDR", INTO(add_server, servers),
                     "unix:PATH, HOST:PORT or dns:NAME:PORT; repeatable"},
    [FLAG_TIMEOUT] = {"timeout", "DURATION", INTO(set_period, timeout),
                      "each call's deadline, such as 500ms (default 10s)"},
    [FLAG_JSON] = {"json", NULL, INTO(set_true, json), "print one JSON object"},
    [FLAG_HELP] = {"help", NULL, NULL, 0, "print this text"},
    [FLAG_VERSION] = {"version", NULL, NULL, 0, "print the version"},
    [FLAG_GENERATE] = {"generate", "FORMAT", INTO(set_format, generated),
                       "print the page for man, or completions for a shell"},
    [FLAG_SIMULATE] = {"simulate", "GPUS", INTO(set_gpus, simulate),
                       "on simulated GPUs, such as h100,h100,t4"},
    [FLAG_KEEP] = {"keep", NULL, INTO(set_true, keep), "leave the daemon running"},
    [FLAG_DEVICE] = {"device", "DEVICE", INTO(set_trimmed, device),
                     "a UUID or, with one server, an index"},
    [FLAG_LEASE] = {"lease", "ID", INTO(set_lease, lease_id), "only this lease's"},
    [FLAG_SIZE] = {"size", "SIZE", INTO(set_size, size_bytes),
                   "of each copy (default 256MiB, or a quarter of the room)"},
    [FLAG_VIEW] = {"view", "VIEW", INTO(set_view, view),
                   "clika, extended or cal: the fields of that interface"},
    [FLAG_HEAP] = {"heap", "HEAP", INTO(set_heap, heap), HEAP_NAMES},
    [FLAG_HTML] = {"html", "FILE", INTO(set_exact, html_path),
                   "write a page that needs nothing else"},
    [FLAG_INTERVAL] = {"interval", "DURATION", INTO(set_period, interval),
                       "the time between two frames (default 1s)"},
    [FLAG_RESET_PEAKS] = {"reset-peaks", NULL, INTO(set_true, reset_peaks),
                          "then set the peaks to the present figures"},
    [FLAG_VERIFY] = {"verify", NULL, INTO(set_true, verify),
                     "write to both ends of every block, and check them"},
    [FLAG_RESERVE] = {"reserve", "SIZE", INTO(set_size, size_bytes), "how much, on each device"},
    [FLAG_NAME] = {"name", "NAME", INTO(set_exact, name),
                   "only devices with this in their name, such as h100"},
    [FLAG_MAPPABLE] = {"mappable", NULL, INTO(set_true, mappable),
                       "let processes on the server's host map it"},
    [FLAG_EVICTABLE] = {"evictable", NULL, INTO(set_true, evictable),
                        "let it go when its room is needed and nobody holds it"},
    [FLAG_UNUSED] = {"unused", NULL, INTO(set_true, unused),
                     "only if nobody holds it; without a NAME, all such"},
    [FLAG_COUNT] = {"count", "N", INTO(set_count, count), "that many devices, all or none"},
    [FLAG_SAME_HOST] = {"same-host", NULL, INTO(set_true, same_host), "all of them on one server"},
    [FLAG_COMPUTE_CAPABILITY] = {"compute-capability", "X.Y", INTO(set_capability, capability),
                                 "at least this one"},
    [FLAG_BF16] = {"bf16", NULL, INTO(set_true, needs_bf16), "only devices that support bf16"},
    [FLAG_FP8] = {"fp8", NULL, INTO(set_true, needs_fp8), "only devices that support fp8"},
    [FLAG_TENANT] = {"tenant", "TENANT", INTO(set_trimmed, tenant),
                     "for an admin: act for this tenant"},
    [FLAG_WAIT] = {"wait", "DURATION", INTO(set_duration, wait),
                   "how long to wait (default: run 0, drain for ever)"},
    [FLAG_FORCE] = {"force", NULL, INTO(set_true, force),
                    "list what is left after --wait (then 0), and discard it"},
    [FLAG_REMOTE] = {"remote", NULL, INTO(set_true, remote),
                     "on any server, for a command that uses libgpupool"},
    [FLAG_ON_LOST] = {"on-lost", "ACTION", INTO(set_stops, stops_on_loss),
                      "if a lease is lost: stop (the default) or continue"},
    [FLAG_ON_OVERRUN] = {"on-overrun", "ACTION", INTO(set_stops, stops_on_overrun),
                         "if it uses too much: continue (the default) or stop"},
    [FLAG_GRACE] = {"grace", "DURATION", INTO(set_duration, grace),
                    "on a stop, from SIGTERM to SIGKILL (default 10s)"},
    [FLAG_HOST] = {"host", "NAME...", INTO(add_word, hosts),
                   "the DNS names and IP addresses that clients will use"},
    [FLAG_ROLE] = {"role", "ROLE", INTO(set_role, role), "observer, user (the default) or admin"},
    [FLAG_QUOTA] = {"quota", "SIZE", INTO(set_size, quota_bytes),
                    "the most that it may have on each device"},
    [FLAG_NO_MAP] = {"no-map", NULL, INTO(set_true, may_not_map),
                     "forbid it to map memory into its processes"},
    [FLAG_OUTPUT] = {"output", "FILE", INTO(set_exact, output_path),
                     "where the token goes (default TENANT.token)"},
};
