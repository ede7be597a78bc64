#include "client/cli/support/json.h"

#include <gpupool/gpupool.h>
#include <stdlib.h>

#include "client/cli/support/or_exit.h"
#include "common/text.h"

json_t *new_object(void)
{
    return or_exit(json_object());
}

json_t *new_array(void)
{
    return or_exit(json_array());
}

json_t *text_json(const char *text)
{
    json_t *value = json_string(text);
    if (!value) {
        char *escaped = text_escape(text);
        value = json_string(or_exit(escaped));
        free(escaped);
    }
    return or_exit(value);
}

void set_text(json_t *object, const char *key, const char *text)
{
    json_object_set_new(object, key, text_json(text));
}

void set_number(json_t *object, const char *key, uint64_t number)
{
    json_object_set_new(object, key, or_exit(json_integer((json_int_t)number)));
}

void set_flag(json_t *object, const char *key, bool flag)
{
    json_object_set_new(object, key, json_boolean(flag));
}

void set_seconds(json_t *object, const char *key, uint64_t milliseconds)
{
    if (milliseconds == GPUPOOL_UNLIMITED)
        json_object_set_new(object, key, json_null());
    else
        json_object_set_new(object, key, or_exit(json_real((double)milliseconds / 1000)));
}

void set_limit(json_t *object, const char *key, uint64_t number)
{
    if (number == GPUPOOL_UNLIMITED)
        json_object_set_new(object, key, json_null());
    else
        set_number(object, key, number);
}
