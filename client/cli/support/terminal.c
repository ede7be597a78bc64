#include "client/cli/support/terminal.h"

#include <langinfo.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#include "client/cli/support/strings.h"
#include "common/text.h"

struct screen screen_size(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0 || size.ws_row == 0)
        return (struct screen){80, 24};
    return (struct screen){size.ws_col, size.ws_row};
}

bool has_capable_terminal(void)
{
    return isatty(STDOUT_FILENO) && strcmp(text_or(getenv("TERM"), ""), "dumb") != 0;
}

const char *glyph(const char *unicode, const char *ascii)
{
    bool takes_utf8 = strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
    return takes_utf8 ? unicode : ascii;
}

struct formatted colour(const char *code)
{
    struct formatted out = {{0}};
    if (has_capable_terminal() && !*text_or(getenv("NO_COLOR"), ""))
        (void)snprintf(out.text, sizeof out.text, "\x1b[%sm", code);
    return out;
}

void print_cut(FILE *stream, const char *text, int columns)
{
    char *safe = or_exit(text_escape(text));
    int used = 0;
    size_t length = 0, total = strlen(safe);
    while (length < total) {
        wchar_t character = L'?';
        size_t bytes = mbrtowc(&character, safe + length, total - length, &(mbstate_t){0});
        int width = wcwidth(character);
        /* What the locale does not know is taken as one byte in one column. */
        if (bytes > total)
            bytes = 1;
        if (width < 0)
            width = 1;
        if (used + width > columns)
            break;
        used += width;
        length += bytes;
    }
    (void)fwrite(safe, 1, length, stream);
    free(safe);
}
