/* The handlers of SessionService. */
#include "server/handlers/handlers.h"
#include "server/node/sessions.h"

void handle_open_session(const struct caller *caller, const void *message)
{
    (void)message;
    PbOpenSessionResponse response = pb_open_session_response();
    gpupool_error *error = node_open_session(caller, &response.session_id);
    caller_reply(caller, error, &response);
}

static void add_outcome(struct reply *reply, enum call_outcome outcome, struct iovec bytes)
{
    static const Gpupool__V1__CallOutcome on_wire[] = {
        [OUTCOME_RUNNING] = CALL_OUTCOME(RUNNING),
        [OUTCOME_SUCCEEDED] = CALL_OUTCOME(SUCCEEDED),
        [OUTCOME_FAILED] = CALL_OUTCOME(FAILED),
        [OUTCOME_FORGOTTEN] = CALL_OUTCOME(FORGOTTEN),
    };
    PbFenceResponse response = pb_fence_response();
    response.outcome = on_wire[outcome];
    response.reply = (ProtobufCBinaryData){bytes.iov_len, bytes.iov_base};
    reply_add(reply, &response);
}

void handle_fence(const struct caller *caller, const void *message)
{
    const PbFenceRequest *request = message;
    struct fence_request decoded = {.target = {request->session_id, request->epoch},
                                    .waits = request->wait,
                                    .add_outcome = add_outcome};
    node_fence(caller, &decoded);
}
