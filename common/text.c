#include "common/text.h"

#include <ctype.h>
#include <locale.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "common/invariant.h"

char *text_trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    text[length] = '\0';
    return text;
}

char *text_skip_byte_order_mark(char *text)
{
    static const char mark[] = "\xEF\xBB\xBF";
    if (strncmp(text, mark, strlen(mark)) == 0)
        return text + strlen(mark);
    return text;
}

char *text_next_item(char **list)
{
    while (*list) {
        char *item = text_trim(strsep(list, ","));
        if (*item)
            return item;
    }
    return NULL;
}

/* How many bytes a UTF-8 character has that starts with this one. */
static size_t character_bytes(unsigned char first)
{
    if (first >= 0xF0)
        return 4;
    if (first >= 0xE0)
        return 3;
    return first >= 0xC0 ? 2 : 1;
}

void text_drop_partial_character(char *text)
{
    size_t length = strlen(text);
    size_t start = length;
    while (start > 0 && ((unsigned char)text[start - 1] & 0xC0) == 0x80)
        start--;
    if (start == 0)
        return;
    start--;
    if (length - start < character_bytes((unsigned char)text[start]))
        text[start] = '\0';
}

void text_copy(char *target, size_t size, const char *source)
{
    INVARIANT(size > 0);
    size_t length = strnlen(source, size - 1);
    memcpy(target, source, length);
    target[length] = '\0';
    if (source[length])
        text_drop_partial_character(target);
}

static bool changes_direction(wchar_t character)
{
    return (character >= 0x202A && character <= 0x202E) ||
           (character >= 0x2066 && character <= 0x2069);
}

static locale_t utf8;

static void open_utf8(void)
{
    utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
}

void text_print_safely(FILE *stream, const char *text)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_utf8);
    locale_t previous = uselocale(utf8);
    for (size_t left = strlen(text); left > 0;) {
        mbstate_t state = {0};
        wchar_t character = 0;
        size_t length = mbrtowc(&character, text, left, &state);
        bool is_invalid = length > left; /* mbrtowc gives (size_t)-1 or -2 for that. */
        if (is_invalid) {
            length = 1;
            (void)fprintf(stream, "\\x%02x", (unsigned char)*text);
        } else if (iswprint((wint_t)character) && !changes_direction(character)) {
            (void)fwrite(text, 1, length, stream);
        } else if (character == '\n') {
            (void)fputs("\\n", stream);
        } else if (character == '\t') {
            (void)fputs("\\t", stream);
        } else {
            (void)fprintf(stream, character < 0x80 ? "\\x%02x" : "\\u%04x", (unsigned)character);
        }
        text += length;
        left -= length;
    }
    uselocale(previous);
}

char *text_escape(const char *text)
{
    char *escaped = NULL;
    size_t size;
    FILE *stream = open_memstream(&escaped, &size);
    if (!stream)
        return NULL;
    text_print_safely(stream, text);
    (void)fclose(stream);
    return escaped;
}

const char *text_from_environment(const char *name)
{
    const char *value = getenv(name);
    if (!value || value[strspn(value, " \t\r\n")] == '\0')
        return NULL;
    return value;
}

struct escaped text_escaped(const char *text)
{
    struct escaped result;
    char *whole = text_escape(text);
    text_copy(result.text, sizeof result.text, whole ? whole : "?");
    free(whole);
    return result;
}

bool text_is_utf8(const char *text)
{
    /* By the length of a character. A lower one would have had a shorter form. */
    static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    for (const unsigned char *next = (const unsigned char *)text; *next;) {
        unsigned char first = *next++;
        if (first < 0x80)
            continue;
        if (first < 0xC0 || first > 0xF4)
            return false;
        size_t length = character_bytes(first);
        uint32_t code = first & (0x7FU >> length);
        for (size_t i = 1; i < length; i++) {
            if ((*next & 0xC0) != 0x80)
                return false;
            code = code << 6 | (*next++ & 0x3FU);
        }
        bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
        if (code < least[length] || code > 0x10FFFF || is_surrogate)
            return false;
    }
    return true;
}
