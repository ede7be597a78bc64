/* The parts of requests that several methods have, as the node's operations take them. Nothing is
 * checked here, and all text stays in the request. */
#pragma once

#include "common/messages.h"
#include "server/node/pages.h"
#include "server/node/range_cursor.h"
#include "server/node/specs.h"

struct spec_request decode_spec(const PbAllocationSpec *spec);

struct range_list decode_ranges(PbRange *const *ranges, size_t count);

#define DECODE_PAGE(request, add_token) \
    ((struct page_request){.device = (request)->device, \
                           .page_token = (request)->page_token, \
                           .page_size = (request)->page_size, \
                           .add_next_token = (add_token)})
