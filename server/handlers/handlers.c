#include "server/handlers/handlers.h"

void reply_add(struct reply *reply, const void *message)
{
    uint8_t *added = reply_extend(reply, protobuf_c_message_get_packed_size(message));
    if (added)
        protobuf_c_message_pack(message, added);
}

void caller_reply(const struct caller *caller, gpupool_error *error, const void *message)
{
    struct reply reply = {0};
    if (!error)
        reply_add(&reply, message);
    caller_finish(caller, error, &reply);
}
