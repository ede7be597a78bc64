#include "server/node/mappings.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/units.h"
#include "server/base/clock.h"
#include "server/base/field_checks.h"
#include "server/device/descriptors.h"

enum { DESCRIPTORS_TO_REDEEM = 2 };

/* ---- Asking for a ticket ---- */

static gpupool_error *fill_in_ticket(const struct node *node, const struct ticket_request *request,
                                     struct ticket *ticket)
{
    uint64_t ttl = request->ttl;
    if (ttl > MAX_TICKET_TTL)
        return error_new(STATUS_INVALID_ARGUMENT, "a ticket's ttl is at most %s",
                         format_duration(MAX_TICKET_TTL).text);
    bool wraps = request->wrap != NULL, maps = request->allocation_id != 0;
    if (wraps == maps)
        return error_new(STATUS_INVALID_ARGUMENT, "give either an allocation_id or wrap");
    TRY(check_count("leases of the job", request->job_lease_count, MAX_POSSIBLE_PARENTS));
    ticket->deadline = lease_clock_now() + (ttl ? ttl : MAX_TICKET_TTL);
    ticket->range.lease_id = request->lease_id;
    ticket->range.allocation_id = request->allocation_id;
    /* A drain lets clients map what they hold. A stop removes the map socket first. */
    if (wraps || node->is_stopping)
        TRY(node_require_running(node));
    if (maps)
        return NULL;

    TRY(spec_from_request(request->wrap, &ticket->spec));
    ticket->spec.is_wrapped = true;
    if (ticket->spec.is_mappable)
        return error_new(STATUS_NOT_MAPPABLE, "wrapped memory is its owner's to map");
    return NULL;
}

/* Redeeming checks again. This is so that a mistake shows at the first step. */
static gpupool_error *check_ticket(struct device *device, const struct ticket_request *request,
                                   struct ticket *ticket)
{
    struct allocation *allocation;
    struct lease *lease;
    gpupool_error *error;
    struct ledger *ledger = device_enter(device);
    if (ticket->spec.is_wrapped)
        error = lease_require(ledger, ticket->range.scope, ticket->range.lease_id, &lease);
    else
        error = mapping_check(ledger, &ticket->range, &allocation);
    for (size_t i = 0; i < request->job_lease_count && !ticket->job_lease_id; i++)
        if (lease_find(ledger, ticket->range.scope, request->job_lease_ids[i]))
            ticket->job_lease_id = request->job_lease_ids[i];
    device_leave(device);
    return error;
}

gpupool_error *node_create_map_ticket(const struct caller *caller,
                                      const struct ticket_request *request,
                                      uint8_t out_secret[TICKET_BYTES], const char **out_path)
{
    struct node *node = caller->node;
    struct ticket wanted = {
        .range.scope = caller_scope(caller), .tenant = caller->tenant, .origin = caller->origin};
    INVARIANT(caller->role >= ROLE_USER);
    TRY(fill_in_ticket(node, request, &wanted));
    TRY(check_ticket(node_device_of(node, request->lease_id), request, &wanted));
    if (!node->mapping_hook.socket_path)
        return error_new(STATUS_NOT_MAPPABLE,
                         "this server has no map socket; it needs --listen with a unix socket "
                         "whose path has at most 103 bytes");

    struct principal principal = {caller->tenant, caller->role, caller->guest};
    TRY(access_grant(node->access, caller_evidence(caller), principal, &wanted.grant));
    gpupool_error *error = tickets_issue(&node->tickets, &wanted, out_secret);
    if (error)
        grant_free(wanted.grant);
    else
        *out_path = node->mapping_hook.socket_path;
    return error;
}

/* ---- Redeeming it ---- */

gpupool_error *redemption_claim(struct redemption *redemption, struct node *node,
                                const uint8_t *secret, size_t size)
{
    INVARIANT(!redemption->ticket && !redemption->charged_tenant);
    TRY(tickets_redeem(&node->tickets, secret, size, lease_clock_now(), &redemption->ticket));
    if (redemption->ticket->spec.is_wrapped != (redemption->descriptor >= 0))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a ticket to wrap comes with a descriptor, and one to map without");
    TRY(descriptors_take(redemption->ticket->tenant, DESCRIPTORS_TO_REDEEM));
    redemption->charged_tenant = redemption->ticket->tenant;
    redemption->charged_descriptors = DESCRIPTORS_TO_REDEEM;
    return NULL;
}

/* The vault gets it before the journal tells of the mapping. */
static gpupool_error *keep_connection(struct redemption *redemption)
{
    struct device *device = redemption->job.device;
    if (!device->config.deposits)
        return NULL;
    device_leave(device);
    gpupool_error *error = deposits_put(device->config.deposits, DEPOSIT_PLAIN,
                                        redemption->connection, &redemption->connection_key);
    device_reenter(device);
    return error;
}

static gpupool_error *run_export(struct job *job)
{
    struct redemption *redemption = CONTAINER_OF(job, struct redemption, job.job);
    struct device *device = redemption->job.device;
    const struct properties *properties = &device->backend->properties;
    INVARIANT(holds_mutex(&device->lock) && redemption->descriptor < 0);
    TRY(keep_connection(redemption));
    TRY(mapping_open(&device->ledger, &redemption->ticket->range, redemption->ticket->job_lease_id,
                     redemption->connection_key, &redemption->mapping));
    const struct allocation *allocation = redemption->mapping->allocation;
    TRY(device_export(device, allocation->dedicated, &redemption->descriptor));

    redemption->allocation_id = allocation->id;
    redemption->size_bytes = allocation->block.size;
    redemption->gpu = properties->kind == DEVICE_KIND_CUDA ? properties->uuid : "";
    redemption->is_sealed = allocation->shared_owners->is_sealed;
    redemption->is_memfd = backend_uses_memfd(device->backend, allocation->spec.heap);
    return NULL;
}

/* A mapping is undone by redemption_end. */
void redemption_undo(struct redemption *redemption)
{
    const struct ticket *ticket = redemption->ticket;
    if (ticket->spec.is_wrapped)
        device_free(redemption->job.device, ALL_TENANTS, ticket->range.lease_id,
                    &redemption->allocation_id, 1);
}

static void on_done(struct job *job, gpupool_error *error)
{
    struct redemption *redemption = CONTAINER_OF(job, struct redemption, job.job);
    INVARIANT(!holds_mutex(&redemption->job.device->lock));
    alloc_batch_destroy(&redemption->job.batch);
    if (!error) {
        /* The credential may have ended while the job waited. */
        error = grant_check(redemption->ticket->grant);
        if (error)
            redemption_undo(redemption);
    }
    redemption->done(redemption, error);
}

void redemption_start(struct redemption *redemption, struct node *node)
{
    const struct ticket *ticket = redemption->ticket;
    struct allocate_job *job = &redemption->job;
    INVARIANT(redemption->charged_descriptors == DESCRIPTORS_TO_REDEEM);
    *job = (struct allocate_job){
        .job = {.in_queue.tenant = ticket->tenant, .run = run_export, .done = on_done},
        .device = node_device_of(node, ticket->range.lease_id),
        .ids = &redemption->allocation_id,
        .descriptor = redemption->descriptor};
    if (!ticket->spec.is_wrapped) {
        device_submit(job->device, &job->job);
        return;
    }
    gpupool_error *error = alloc_batch_init(&job->batch, ticket->range.scope,
                                            ticket->range.lease_id, &ticket->spec, 1);
    job->batch.origin = ticket->origin;
    if (error)
        on_done(&job->job, error);
    else
        device_allocate(job);
}

/* A descriptor that stayed open here would keep the memory for good. */
void redemption_drop_request(struct redemption *redemption)
{
    if (redemption->descriptor >= 0)
        close(redemption->descriptor);
    redemption->descriptor = -1;
    ticket_free(redemption->ticket);
    redemption->ticket = NULL;
}

void redemption_end(struct redemption *redemption)
{
    redemption_drop_request(redemption);
    if (redemption->mapping) {
        INVARIANT(!holds_mutex(&redemption->job.device->lock));
        mapping_close(device_enter(redemption->job.device), redemption->mapping);
        device_leave(redemption->job.device);
        redemption->mapping = NULL;
    }
    if (redemption->connection_key)
        deposits_take_back_later(redemption->job.device->config.deposits,
                                 redemption->connection_key);
    redemption->connection_key = 0;
}

void redemption_note_answer(struct redemption *redemption)
{
    mapping_note_answer(device_enter(redemption->job.device), redemption->mapping);
    device_leave(redemption->job.device);
}

void redemption_keep_charged(struct redemption *redemption, uint64_t descriptor_count)
{
    INVARIANT(descriptor_count <= redemption->charged_descriptors);
    if (redemption->charged_tenant)
        descriptors_give_back(redemption->charged_tenant,
                              redemption->charged_descriptors - descriptor_count);
    redemption->charged_descriptors = descriptor_count;
}

uint64_t redemption_max_unticketed(void)
{
    return descriptors_max_unticketed();
}

/* ---- After a restart ---- */

/* Only counts them if the list is NULL. */
static size_t list_mappings(struct node *node, struct restored_mapping *list)
{
    size_t count = 0;
    for (size_t i = 0; i < node->device_count; i++) {
        struct device *device = node->devices[i];
        struct mapping *mapping = LIST_FIRST(&device_enter(device)->mappings);
        for (; mapping; mapping = LIST_NEXT(mapping, in_ledger), count++)
            if (list)
                list[count] = (struct restored_mapping){
                    device, mapping, deposits_find(node->deposits, mapping->connection_key),
                    mapping->is_answered};
        device_leave(device);
    }
    return count;
}

gpupool_error *node_list_restored_mappings(struct node *node, struct restored_mapping **out,
                                           size_t *out_count)
{
    *out = calloc(list_mappings(node, NULL) + 1, sizeof **out);
    if (!*out)
        return error_no_memory();
    *out_count = list_mappings(node, *out);
    return NULL;
}

void redemption_resume(struct redemption *redemption, const struct restored_mapping *restored)
{
    device_enter(restored->device);
    *redemption = (struct redemption){
        .connection = restored->connection,
        .descriptor = -1,
        .mapping = restored->mapping,
        .job.device = restored->device,
        .connection_key = restored->mapping->connection_key,
        .charged_tenant = allocation_account(restored->mapping->allocation)->tenant,
        .charged_descriptors = 1,
    };
    device_leave(restored->device);
    descriptors_take_anyway(redemption->charged_tenant, redemption->charged_descriptors);
}
