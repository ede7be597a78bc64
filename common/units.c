#include "common/units.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* Wide enough for any 64-bit figure times any unit, so the arithmetic is exact. */
__extension__ typedef unsigned __int128 wide;

struct decimal {
    wide whole;
    uint64_t fraction, scale; /* The value is whole + fraction / scale. */
};

static const char *skip_space(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

/* Reads a number and the space after it. Past 64 bits, `whole` stays just too large. */
static bool read_decimal(const char **cursor, struct decimal *out)
{
    const char *at = skip_space(*cursor);
    bool has_digits = false;
    *out = (struct decimal){.scale = 1};
    for (; isdigit((unsigned char)*at); at++) {
        has_digits = true;
        out->whole = out->whole * 10 + (unsigned)(*at - '0');
        if (out->whole > UINT64_MAX)
            out->whole = (wide)UINT64_MAX + 1;
    }
    if (*at == '.') {
        for (at++; isdigit((unsigned char)*at); at++) {
            has_digits = true;
            if (out->scale > UINT64_MAX / 100)
                continue;
            out->fraction = out->fraction * 10 + (unsigned)(*at - '0');
            out->scale *= 10;
        }
    }
    *cursor = skip_space(at);
    return has_digits;
}

static wide times(const struct decimal *number, uint64_t unit)
{
    return number->whole * unit + (wide)number->fraction * unit / number->scale;
}

bool parse_u64(const char *text, uint64_t *out)
{
    struct decimal number;
    if (strchr(text, '.') || !read_decimal(&text, &number) || *text || number.whole > UINT64_MAX)
        return false;
    *out = (uint64_t)number.whole;
    return true;
}

/* In bytes, which is 1 if there is none. */
static uint64_t read_size_unit(const char **cursor)
{
    static const char prefixes[] = "kmgtpe";
    const char *at = *cursor;
    const char *prefix = strchr(prefixes, tolower((unsigned char)*at));
    uint64_t unit = 1;
    if (*at && prefix) {
        uint64_t step = 1000;
        at++;
        if (tolower((unsigned char)*at) == 'i') {
            step = 1024;
            at++;
        }
        for (const char *smaller = prefixes; smaller <= prefix; smaller++)
            unit *= step;
    }
    if (tolower((unsigned char)*at) == 'b')
        at++;
    *cursor = skip_space(at);
    return unit;
}

gpupool_error *parse_size(const char *text, uint64_t *out_bytes)
{
    const char *at = text;
    struct decimal number;
    bool is_number = read_decimal(&at, &number);
    uint64_t unit = read_size_unit(&at);
    if (!is_number || *at || (unit == 1 && number.fraction))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "\"%s\" is not a size; write it like 4096, 512MiB or 1.5GB", text);
    if (times(&number, unit) > UINT64_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the size \"%s\" is too large", text);
    *out_bytes = (uint64_t)times(&number, unit);
    return NULL;
}

/* In nanoseconds, or 0 if there is none. */
static uint64_t read_duration_unit(const char **cursor)
{
    static const struct {
        const char *name;
        uint64_t ns;
    } units[] = {{"ms", MILLISECOND}, {"s", SECOND}, {"sec", SECOND}, {"m", MINUTE},
                 {"min", MINUTE},     {"h", HOUR},   {"d", 24 * HOUR}};
    size_t length = 0;
    while (isalpha((unsigned char)(*cursor)[length]))
        length++;
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        if (strlen(units[i].name) == length && strncasecmp(*cursor, units[i].name, length) == 0) {
            *cursor = skip_space(*cursor + length);
            return units[i].ns;
        }
    }
    return 0;
}

gpupool_error *parse_duration(const char *text, uint64_t *out_ns)
{
    uint64_t bare;
    if (parse_u64(text, &bare) && bare == 0) {
        *out_ns = 0;
        return NULL;
    }
    wide total = 0;
    const char *at = text;
    do {
        struct decimal number;
        bool is_number = read_decimal(&at, &number);
        uint64_t unit = read_duration_unit(&at);
        if (!is_number || !unit)
            return error_new(STATUS_INVALID_ARGUMENT,
                             "\"%s\" is not a duration; write it like 500ms, 15s or 1h30m", text);
        total += times(&number, unit);
        /* Low enough that adding a clock's reading cannot wrap. */
        if (total > UINT64_MAX / 4)
            return error_new(STATUS_INVALID_ARGUMENT, "the duration \"%s\" is too long", text);
    } while (*at);
    *out_ns = (uint64_t)total;
    return NULL;
}

struct formatted format_size(uint64_t bytes)
{
    static const char *const names[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t power = 0;
    while (power + 1 < COUNT_OF(names) && bytes >> (10 * (power + 1)))
        power++;
    uint64_t unit = UINT64_C(1) << (10 * power);
    struct formatted out;
    (void)snprintf(out.text, sizeof out.text, "%.*f%s", bytes % unit ? 1 : 0,
                   (double)bytes / (double)unit, names[power]);
    return out;
}

struct formatted format_duration(uint64_t ns)
{
    struct formatted out;
    if (ns >= MINUTE) {
        uint64_t parts[] = {ns / HOUR, ns % HOUR / MINUTE, ns % MINUTE / SECOND};
        size_t used = 0;
        for (size_t i = 0; i < COUNT_OF(parts); i++)
            if (parts[i])
                used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%" PRIu64 "%c",
                                         parts[i], "hms"[i]);
    } else if (ns >= SECOND || ns == 0) {
        (void)snprintf(out.text, sizeof out.text, "%.3gs", (double)ns / SECOND);
    } else if (ns < 100) {
        /* %g would use an exponent. */
        (void)snprintf(out.text, sizeof out.text, "%.6fms", (double)ns / MILLISECOND);
    } else {
        (void)snprintf(out.text, sizeof out.text, "%.3gms",
                       (double)min_u64(ns, 999 * MILLISECOND) / MILLISECOND);
    }
    return out;
}

struct formatted format_count(uint64_t count)
{
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%" PRIu64, count);
    struct formatted out = {{0}};
    char *at = out.text;
    for (int i = 0; i < length; i++) {
        if (i > 0 && (length - i) % 3 == 0)
            *at++ = ',';
        *at++ = digits[i];
    }
    return out;
}

struct formatted format_time(uint64_t unix_ns)
{
    time_t seconds = (time_t)(unix_ns / SECOND);
    struct tm parts;
    struct formatted out;
    size_t used = strftime(out.text, sizeof out.text, "%FT%T", gmtime_r(&seconds, &parts));
    (void)snprintf(out.text + used, sizeof out.text - used, ".%03uZ",
                   (unsigned)(unix_ns % SECOND / MILLISECOND));
    return out;
}
