#include "tests/bench/programs/contender.h"

static struct contender self;
static size_t prepared_bytes;

static void resize(uint64_t size)
{
    MUST(size <= prepared_bytes);
    host.size = size;
    check_round_trip(self.write, self.read);
}

static void prepare(uint64_t size)
{
    host_prepare(size);
    prepared_bytes = size;
    if (self.prepare)
        self.prepare();
    resize(size);
}

static void time_calls(uint64_t count)
{
    time_each(self.call, count);
}

static void time_writes(uint64_t count)
{
    time_each(self.write, count);
}

static void time_reads(uint64_t count)
{
    time_each(self.read, count);
}

static void probe(uint64_t pause_us)
{
    time_paced(self.call, pause_us);
}

static void call_from(uint64_t start_ns)
{
    time_spell(self.call, start_ns);
}

static void read_from(uint64_t start_ns)
{
    time_spell(self.read, start_ns);
}

void contender_serve(struct contender contender, const struct verb *more)
{
    struct verb verbs[32] = {
        {"prepare", prepare},     {"resize", resize},       {"call", time_calls},
        {"write", time_writes},   {"read", time_reads},     {"probe", probe},
        {"call_from", call_from}, {"read_from", read_from},
    };
    size_t count = 0;
    while (verbs[count].name)
        count++;
    for (; more && more->name; more++) {
        MUST(count + 1 < COUNT_OF(verbs));
        verbs[count++] = *more;
    }
    self = contender;
    worker_serve(verbs);
}
