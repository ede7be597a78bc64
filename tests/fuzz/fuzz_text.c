/* The same text as a size, a duration, an address, something to print and a trace. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/cli/commands/replay/trace.h"
#include "common/address.h"
#include "common/text.h"
#include "common/units.h"
#include "tests/fuzz/fuzz.h"

typedef gpupool_error *parser(const char *text, uint64_t *out);

/* Takes the error. */
static bool is_accepted(gpupool_error *error, const char *text)
{
    if (!error)
        return true;
    REQUIRE_OF(error->message, error->status == STATUS_INVALID_ARGUMENT);
    REQUIRE_OF(error->message, !is_utf8(text) || is_utf8(error->message));
    error_free(error);
    return false;
}

/* Letter case and the space around a value mean nothing. */
static bool parse_either_way(parser *parse, const char *text, uint64_t *out)
{
    char *loud;
    REQUIRE(asprintf(&loud, " \t%s\r\n", text) > 0);
    for (char *at = loud; *at; at++)
        *at = (char)toupper((unsigned char)*at);
    *out = 7;
    uint64_t other = *out;
    bool is_valid = is_accepted(parse(text, out), text);
    REQUIRE_OF(text, is_accepted(parse(loud, &other), loud) == is_valid && other == *out);
    REQUIRE_OF(text, is_valid || *out == 7);
    free(loud);
    return is_valid;
}

static void require_read_back(parser *parse, const char *text, uint64_t value, uint64_t tolerance)
{
    uint64_t back = 0;
    REQUIRE_OK(parse(text, &back));
    REQUIRE_OF(text, max_u64(back, value) - min_u64(back, value) <= tolerance);
}

/* What is printed can be typed, and means the same but for its rounding. */
static void check_printed(uint64_t value)
{
    char digits[24];
    (void)snprintf(digits, sizeof digits, "%" PRIu64, value);
    require_read_back(parse_size, digits, value, 0);
    /* Above this it may round to 16EiB. */
    if (value < UINT64_MAX / 16 * 15)
        require_read_back(parse_size, format_size(value).text, value, value / 20);
    if (value <= UINT64_MAX / 4)
        require_read_back(parse_duration, format_duration(value).text, value, value / 60);
}

static void check_numbers(const char *text)
{
    uint64_t value;
    if (parse_u64(text, &value)) {
        REQUIRE_OF(text, value == strtoull(text, NULL, 10));
        require_read_back(parse_size, text, value, 0);
    }
    if (parse_either_way(parse_size, text, &value))
        check_printed(value);
    if (parse_either_way(parse_duration, text, &value))
        check_printed(value);
}

static void check_address(const char *text)
{
    struct address first, second;
    if (!is_accepted(address_parse(text, &first), text))
        return;
    REQUIRE_OF(text, !*first.path != !*first.host);
    REQUIRE_OK(address_parse(first.text, &second));
    REQUIRE_OF(text, strcmp(first.text, second.text) == 0 && strcmp(first.path, second.path) == 0);
    REQUIRE_OF(text, strcmp(first.host, second.host) == 0 && first.port == second.port);

    /* However far off it is, the rest of a text is not ignored. */
    char *longer;
    REQUIRE(asprintf(&longer, "%s%1000s", text, "!") > 0);
    REQUIRE_OF(text,
               !is_accepted(address_parse(longer, &second), longer) || strchr(second.path, '!'));
    free(longer);
}

static void check_escaping(const char *text)
{
    char *escaped = text_escape(text);
    char *twice = text_escape(escaped);
    bool is_plain = true;
    REQUIRE_OF(text, is_utf8(escaped) && is_utf8(text_escaped(text).text));
    REQUIRE_OF(text, strcmp(escaped, twice) == 0);
    for (const unsigned char *at = (unsigned char *)escaped; *at; at++) {
        bool is_c1 = at[0] == 0xC2 && at[1] < 0xA0;
        bool is_break_or_turn = at[0] == 0xE2 && at[1] == 0x80 && at[2] >= 0xA8 && at[2] <= 0xAE;
        REQUIRE_OF(text, !iscntrl(*at) && !is_c1 && !is_break_or_turn);
    }
    for (const char *at = text; *at; at++)
        if (!isprint((unsigned char)*at))
            is_plain = false;
    REQUIRE_OF(text, !is_plain || strcmp(escaped, text) == 0);
    free(escaped);
    free(twice);

    char cut[8];
    text_copy(cut, sizeof cut, text);
    REQUIRE_OF(text, strncmp(cut, text, strlen(cut)) == 0);
    if (is_utf8(text))
        REQUIRE_OF(text, is_utf8(cut) && strlen(cut) + 3 >= min_u64(strlen(text), sizeof cut - 1));
}

static bool load_trace(const void *bytes, size_t size, struct trace *out)
{
    char path[40];
    int file = memfd_create("trace", MFD_CLOEXEC);
    REQUIRE(write(file, bytes, size) == (ssize_t)size);
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    gpupool_error *error = trace_load(path, out);
    REQUIRE(!error || strstr(error->message, path));
    close(file);
    return is_accepted(error, "\xFF");
}

/* Each block is allocated once, in order, and freed at most once after that. */
static void recount_trace(const struct trace *trace)
{
    const struct trace_event **live = calloc(trace->block_count + 1, sizeof *live);
    uint64_t live_bytes = 0, peak = 0;
    size_t count = 0;
    REQUIRE(live);
    for (size_t i = 0; i < trace->event_count; i++) {
        const struct trace_event *event = &trace->events[i];
        REQUIRE(event->block < trace->block_count && (i == 0 || event->line > event[-1].line));
        const struct trace_event *before = live[event->block];
        if (event->is_free) {
            REQUIRE(before && before->size_bytes == event->size_bytes);
            live[event->block] = NULL;
            live_bytes = subtract_floor(live_bytes, event->size_bytes);
        } else {
            REQUIRE(event->block == count);
            count++;
            live[event->block] = event;
            live_bytes = add_ceiling(live_bytes, event->size_bytes);
        }
        peak = max_u64(peak, live_bytes);
    }
    REQUIRE(count == trace->block_count && peak == trace->peak_live_bytes);
    free(live);
}

static void check_trace(struct input input, const char *text)
{
    struct trace trace, other = {0};
    bool is_valid = load_trace(input.bytes, input.left, &trace);
    if (strlen(text) < input.left) {
        REQUIRE(!is_valid);
    } else {
        char *from_windows = with_crlf("", text);
        REQUIRE_OF(text, load_trace(from_windows, strlen(from_windows), &other) == is_valid);
        REQUIRE_OF(text, other.event_count == trace.event_count);
        for (size_t i = 0; i < trace.event_count; i++)
            REQUIRE_OF(text, other.events[i].line == trace.events[i].line &&
                                 other.events[i].size_bytes == trace.events[i].size_bytes);
        free(from_windows);
    }
    if (is_valid)
        recount_trace(&trace);
    free(trace.events);
    free(other.events);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    char *text = input_text(input);
    check_numbers(text);
    check_address(text);
    check_escaping(text);
    check_trace(input, text);
    free(text);
    return 0;
}
