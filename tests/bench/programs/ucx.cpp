// UCX's side. "bench_ucx CARD SIZE" offers that much memory and writes how to reach it into the
// file CARD; "bench_ucx CARD" is the worker. Both ends poll. A call is an active message and its
// reply, a write is a put and a flush, and a read is a get.
#include <ucp/api/ucp.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" {
#include "tests/bench/programs/contender.h"
}

namespace
{

enum { REQUEST, REPLY };

struct card {
    uint64_t memory;
    char address[4096], key[4096];
};

ucp_context_h context;
ucp_worker_h worker;
ucp_ep_h far_end, caller;
ucp_rkey_h far_key;
uint64_t far_memory;
bool has_message;
const ucp_request_param_t plainly = {};
const char message[REPLY_BYTES] = {};

void finish(ucs_status_ptr_t request)
{
    MUST(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    MUST(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

ucs_status_t note_message(void *, const void *, size_t, void *, size_t,
                          const ucp_am_recv_param_t *details)
{
    caller = details->reply_ep;
    has_message = true;
    return UCS_OK;
}

void await_message()
{
    while (!has_message)
        ucp_worker_progress(worker);
    has_message = false;
}

void start(unsigned expected_message)
{
    ucp_params_t features = {};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_AM | UCP_FEATURE_RMA;
    MUST(ucp_init(&features, nullptr, &context) == UCS_OK);

    ucp_worker_params_t threads = {};
    threads.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    threads.thread_mode = UCS_THREAD_MODE_SINGLE;
    MUST(ucp_worker_create(context, &threads, &worker) == UCS_OK);

    ucp_am_handler_param_t handler = {};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB;
    handler.id = expected_message;
    handler.cb = note_message;
    MUST(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK);
}

// UCX allocates the memory, so that on one host the other end can map it.
card offer_memory(size_t size)
{
    ucp_mem_h memory;
    ucp_mem_map_params_t wanted = {};
    wanted.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    wanted.length = size;
    wanted.flags = UCP_MEM_MAP_ALLOCATE;
    MUST(ucp_mem_map(context, &wanted, &memory) == UCS_OK);
    ucp_mem_attr_t mapped = {};
    mapped.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
    MUST(ucp_mem_query(memory, &mapped) == UCS_OK);
    memset(mapped.address, 1, size);

    card own = {reinterpret_cast<uint64_t>(mapped.address), {}, {}};
    void *key;
    ucp_address_t *address;
    size_t length;
    MUST(ucp_rkey_pack(context, memory, &key, &length) == UCS_OK && length <= sizeof own.key);
    memcpy(own.key, key, length);
    MUST(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    MUST(length <= sizeof own.address);
    memcpy(own.address, address, length);
    return own;
}

void serve(const char *card_path, size_t size)
{
    start(REQUEST);
    card own = offer_memory(size);
    FILE *file = fopen(card_path, "we");
    MUST(file && fwrite(&own, sizeof own, 1, file) == 1 && fclose(file) == 0);
    MUST(puts("") >= 0 && fflush(stdout) == 0);
    for (;;) {
        await_message();
        finish(ucp_am_send_nbx(caller, REPLY, nullptr, 0, message, REPLY_BYTES, &plainly));
    }
}

void reach(const char *card_path)
{
    start(REPLY);
    auto *theirs = reinterpret_cast<card *>(read_file(card_path, nullptr));
    ucp_ep_params_t where = {};
    where.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    where.address = reinterpret_cast<ucp_address_t *>(theirs->address);
    MUST(ucp_ep_create(worker, &where, &far_end) == UCS_OK);
    MUST(ucp_ep_rkey_unpack(far_end, theirs->key, &far_key) == UCS_OK);
    far_memory = theirs->memory;
}

void call()
{
    ucp_request_param_t answerable = {};
    answerable.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    answerable.flags = UCP_AM_SEND_FLAG_REPLY;
    finish(ucp_am_send_nbx(far_end, REQUEST, nullptr, 0, message, REQUEST_BYTES, &answerable));
    await_message();
}

void write_all()
{
    ucs_status_ptr_t put =
        ucp_put_nbx(far_end, host.bytes, host.size, far_memory, far_key, &plainly);
    finish(ucp_ep_flush_nbx(far_end, &plainly));
    finish(put);
}

void read_all()
{
    finish(ucp_get_nbx(far_end, host.bytes, host.size, far_memory, far_key, &plainly));
}

} // namespace

int main(int count, char **words)
{
    if (count == 3)
        serve(words[1], strtoull(words[2], nullptr, 10));
    reach(words[1]);
    contender_serve({nullptr, call, write_all, read_all}, nullptr);
    _Exit(0);
}
