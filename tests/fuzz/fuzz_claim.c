/* The same text as a stored claim, a ResourceClaim from the API server, a quantity and a name. */
#include <stdlib.h>
#include <string.h>

#include "client/dra/claim.h"
#include "common/limits.h"
#include "tests/fuzz/fuzz.h"

static bool is_accepted(gpupool_error *error)
{
    bool was_accepted = !error;
    REQUIRE(was_accepted || *error->message);
    error_free(error);
    return was_accepted;
}

/* These become parts of paths and URLs. */
static void require_harmless(const char *name)
{
    REQUIRE_OF(name, *name && !strpbrk(name, "/?#%&,= \n") && !strstr(name, ".."));
}

static void check_stored(const char *text)
{
    static struct claim first, second;
    if (!is_accepted(claim_decode(text, &first)))
        return;
    require_harmless(first.id.uid);
    require_harmless(first.id.name_space);
    require_harmless(first.id.name);
    require_harmless(first.namespace_uid);
    REQUIRE(first.share_count > 0 && first.share_count <= MAX_RESULTS);
    for (size_t i = 0; i < first.share_count; i++) {
        require_harmless(first.shares[i].uuid);
        REQUIRE(first.shares[i].bytes > 0 && first.shares[i].bytes <= MAX_SIZE_BYTES);
        REQUIRE(claim_share(&first, first.shares[i].uuid) == &first.shares[i]);
    }
    char *written = claim_encode(&first);
    REQUIRE_OK(claim_decode(written, &second));
    char *again = claim_encode(&second);
    REQUIRE_OF(text, strcmp(written, again) == 0);
    free(written);
    free(again);
}

static void check_allocation(const char *text)
{
    static const struct options options = {.node_name = "n1", .driver_name = "gpu.gpupool.io"};
    struct allocation allocation;
    json_t *claim = json_loads(text, JSON_ALLOW_NUL, NULL);
    if (is_accepted(allocation_read(&options, claim, &allocation))) {
        REQUIRE(allocation.count > 0 && allocation.count <= MAX_RESULTS);
        for (size_t i = 0; i < allocation.count; i++) {
            require_harmless(allocation.results[i].device);
            REQUIRE(allocation.results[i].bytes > 0 && is_utf8(allocation.results[i].request));
        }
    }
    json_decref(claim);
}

static void check_quantity(const char *text)
{
    uint64_t bytes = 0, other = 0;
    if (!quantity_parse(text, &bytes))
        return;
    REQUIRE_OF(text, bytes > 0 && bytes <= MAX_SIZE_BYTES);
    REQUIRE_OF(text, quantity_parse(quantity_format(bytes).text, &other) && other == bytes);
    /* Without an exponent, it is also a size as people type one. */
    if (!strchr(text, 'e'))
        REQUIRE_OF(text, is_accepted(parse_size(text, &other)) && other == bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = input_text((struct input){data, size});
    check_stored(text);
    check_allocation(text);
    check_quantity(text);
    if (is_uid(text) || is_dns_subdomain(text))
        require_harmless(text);
    free(text);
    return 0;
}
