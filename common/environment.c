#include "common/environment.h"

#include <strings.h>

#include "common/base.h"
#include "common/text.h"

gpupool_error *environment_read_switch(const char *variable, bool *value)
{
    static const struct {
        const char *word;
        bool value;
    } words[] = {{"0", false},  {"1", true},   {"false", false}, {"true", true},
                 {"no", false}, {"yes", true}, {"off", false},   {"on", true}};
    const char *given = text_from_environment(variable);
    if (!given)
        return NULL;
    char text[32];
    text_copy(text, sizeof text, given);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text_trim(text), words[i].word) == 0) {
            *value = words[i].value;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "%s must be 1 or 0", variable);
}
