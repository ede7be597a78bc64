/* Sizes, durations, addresses and other text that people type. */
#include "common/address.h"
#include "common/text.h"
#include "common/units.h"
#include "tests/unit/unit.h"

struct example {
    const char *text;
    uint64_t value;
};

TEST(sizes_are_read_as_people_write_them)
{
    const struct example good[] = {{"4096", 4096},
                                   {"512MiB", 512 * MIB},
                                   {"1.5 GiB", 1536 * MIB},
                                   {"40Gi", 40 * GIB},
                                   {"2gb", 2000000000},
                                   {" 1 KIB\r\n", 1024},
                                   {"3M", 3000000},
                                   {".5ki", 512},
                                   {"7b", 7},
                                   {"0", 0},
                                   {"18446744073709551615", UINT64_MAX},
                                   {"0.1GB", 100000000}};
    uint64_t value;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(parse_size(good[i].text, &value));
        assert_int_equal(value, good[i].value);
    }
    const char *bad[] = {"", "GiB", "-1", "1.5", "1,024", "0x10", "1 GiB x", "1e3", "1 2", "."};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(parse_size(bad[i], &value), INVALID_ARGUMENT, "is not a size");
    assert_fails(parse_size("18446744073709551616", &value), INVALID_ARGUMENT, "too large");
    assert_fails(parse_size("16EiB", &value), INVALID_ARGUMENT, "too large");
    assert_fails(parse_size("99999999999999999999999999999999999999999EiB", &value),
                 INVALID_ARGUMENT, "too large");
}

TEST(durations_need_a_unit)
{
    const struct example good[] = {{"500ms", 500 * MILLISECOND}, {"15S", 15 * SECOND},
                                   {"1h30m", 90 * MINUTE},       {" 1 h 30 min ", 90 * MINUTE},
                                   {"1.5s", 1500 * MILLISECOND}, {"0", 0}};
    uint64_t value;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(parse_duration(good[i].text, &value));
        assert_int_equal(value, good[i].value);
    }
    const char *bad[] = {"", "15", "s", "-1s", "1h30", "2 weeks"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(parse_duration(bad[i], &value), INVALID_ARGUMENT, "is not a duration");
    assert_fails(parse_duration("9999999999h", &value), INVALID_ARGUMENT, "too long");
}

TEST(figures_print_short)
{
    assert_string_equal(format_size(0).text, "0B");
    assert_string_equal(format_size(512 * MIB).text, "512MiB");
    assert_string_equal(format_size(1536 * MIB).text, "1.5GiB");
    assert_string_equal(format_size(UINT64_MAX).text, "16.0EiB");
    assert_string_equal(format_duration(250 * MILLISECOND).text, "250ms");
    assert_string_equal(format_duration(90 * MINUTE).text, "1h30m");
    assert_string_equal(format_count(1234567).text, "1,234,567");
    assert_string_equal(format_time(86400 * SECOND + 5 * MILLISECOND).text,
                        "1970-01-02T00:00:00.005Z");
}

TEST(addresses_have_one_spelling)
{
    const char *good[][2] = {{" unix:/a/b ", "unix:/a/b"}, {"UNIX:///a", "unix:/a"},
                             {"./s", "unix:./s"},          {"Node-1:80", "node-1:80"},
                             {"node", "node:7411"},        {"[::1]", "[::1]:7411"},
                             {"[0:0::01]", "[::1]:7411"}};
    struct address address;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(address_parse(good[i][0], &address));
        assert_string_equal(address.text, good[i][1]);
    }
    const char *bad[] = {"",     ":80",        "a:b",   "a:65536", "::1",
                         "[::1", "http://a:1", "unix:", "a b:1"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(address_parse(bad[i], &address), INVALID_ARGUMENT, "is not an address");
    char path[200] = "/";
    memset(path + 1, 'x', 107);
    assert_fails(address_parse(path, &address), INVALID_ARGUMENT, "has 108 bytes");
}

TEST(lists_of_addresses_take_any_separator)
{
    const char *cases[][2] = {
        {" a:1,b , c\td\r\n\n[::1]:2 ", "a:1|b|c|d|[::1]:2|"},
        {"unix:/a unix:b ./c /d dns:e f", "unix:/a|unix:b|./c|/d|dns:e|f|"},
        {"/a b:1 /c [::1]", "/a|b:1|/c|[::1]|"},
        {"unix:/my files/at 12:30/a sock ,b", "unix:/my files/at 12:30/a sock|b|"},
        {"/a\nb", "/a|b|"},
        {" ,\n", ""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char text[100], joined[100] = "", *list = text, *end = joined;
        text_copy(text, sizeof text, cases[i][0]);
        for (const char *item; (item = address_next_in_list(&list));)
            end = stpcpy(stpcpy(end, item), "|");
        assert_string_equal(joined, cases[i][1]);
    }
}

TEST(text_cannot_steer_a_terminal)
{
    const char reversed[] = {(char)0xE2, (char)0x80, (char)0xAE, 0};
    const char *cases[][2] = {{"a\n\x1b[2J", "a\\n\\x1b[2J"},
                              {"caf\xc3\xa9", "caf\xc3\xa9"},
                              {"\xff\xc3", "\\xff\\xc3"},
                              {"\xc2\x9b", "\\u009b"},
                              {reversed, "\\u202e"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *escaped = text_escape(cases[i][0]);
        assert_string_equal(escaped, cases[i][1]);
        free(escaped);
    }
}

TEST(text_is_cut_between_characters)
{
    char target[4];
    text_copy(target, sizeof target, "ab\xc3\xa9");
    assert_string_equal(target, "ab");
    text_copy(target, sizeof target, "a\xc3\xa9z");
    assert_string_equal(target, "a\xc3\xa9");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read_as_people_write_them),
        cmocka_unit_test(durations_need_a_unit),
        cmocka_unit_test(figures_print_short),
        cmocka_unit_test(addresses_have_one_spelling),
        cmocka_unit_test(lists_of_addresses_take_any_separator),
        cmocka_unit_test(text_cannot_steer_a_terminal),
        cmocka_unit_test(text_is_cut_between_characters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
