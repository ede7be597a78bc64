/* What the unit tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "common/base.h"
#include "common/error.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

/* Unlike cmocka's own, it is known not to return. */
#define require(holds) \
    do { \
        if (!(holds)) { \
            fail_msg("%s does not hold", #holds); \
            abort(); \
        } \
    } while (0)

#define assert_ok(call) \
    do { \
        gpupool_error *unexpected = (call); \
        if (unexpected) { \
            fail_msg("%s", unexpected->message); \
            abort(); \
        } \
    } while (0)

#define assert_fails(call, wanted, words) \
    do { \
        gpupool_error *failure = (call); \
        require(failure); \
        assert_string_equal(status_name(failure->status), #wanted); \
        if (!strstr(failure->message, words)) \
            fail_msg("\"%s\" lacks \"%s\"", failure->message, words); \
        error_free(failure); \
    } while (0)

/* SplitMix64, so that a seed gives the same run everywhere. */
static uint64_t seed;

static inline uint64_t next_random(void)
{
    uint64_t z = seed += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

static inline uint64_t random_below(uint64_t limit)
{
    return next_random() % limit;
}
