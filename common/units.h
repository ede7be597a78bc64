/* Sizes, durations and counts as people write and read them. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* 4096, 512MiB, 1.5 GiB, 40Gi, 2gb: with an "i" the unit is binary, without it decimal. */
gpupool_error *parse_size(const char *text, uint64_t *out_bytes);

/* 500ms, 15s, 10m, 1h30m. Only 0 needs no unit. */
gpupool_error *parse_duration(const char *text, uint64_t *out_ns);

/* Decimal digits alone, with white space allowed around them. */
bool parse_u64(const char *text, uint64_t *out);

/* Returned by value, so that `format_size(n).text` lasts to the end of the statement. */
struct formatted {
    char text[40];
};

struct formatted format_size(uint64_t bytes);   /* 100B, 512MiB, 1.5GiB */
struct formatted format_duration(uint64_t ns);  /* 250ms, 1.5s, 1h30m */
struct formatted format_count(uint64_t count);  /* 1,234,567 */
struct formatted format_time(uint64_t unix_ns); /* RFC 3339, in UTC */
