#include "server/node/reply.h"

#include <stdlib.h>

uint8_t *reply_extend(struct reply *reply, size_t size)
{
    size_t needed = reply->size + size;
    if (needed >= reply->capacity) {
        size_t capacity = needed + reply->capacity + 1;
        uint8_t *bytes = realloc(reply->bytes, capacity);
        if (!bytes) {
            reply->lacks_memory = true;
            return NULL;
        }
        reply->bytes = bytes;
        reply->capacity = capacity;
    }
    uint8_t *added = reply->bytes + reply->size;
    reply->size = needed;
    return added;
}

uint8_t *reply_take(struct reply *reply)
{
    uint8_t *bytes = reply->bytes, *fitted = NULL;
    if (reply->capacity > reply->size + 1)
        fitted = realloc(bytes, reply->size + 1);
    *reply = (struct reply){0};
    return fitted ? fitted : bytes;
}
