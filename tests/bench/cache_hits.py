"""The cache's hit ratio on a trace of a chat service, beside exact LRU.

GPUPOOL_BENCH_KV_TRACE names the trace: FAST25-release/traces/conversation_trace.jsonl of
kvcache-ai/Mooncake. Each line's `hash_ids` are the keys of a prompt's blocks.
"""

import collections
import itertools
import json
import os
from pathlib import Path

from bench.harness.results import Results
from bench.harness.workers import Skipped, Stage
from support.cache import DirectCache
from support.direct import Connection

CAPACITIES = (2048, 4096, 8192, 16384, 32768)
VALUE = bytes(1024)


class ExactLru:
    def __init__(self, capacity):
        self.capacity, self.entries = capacity, collections.OrderedDict()

    def contains(self, keys):
        return [key in self.entries for key in keys]

    def get(self, keys):
        self.put(keys, ())
        return [VALUE] * len(keys)

    def put(self, keys, _):
        for key in keys:
            self.entries[key] = None
            self.entries.move_to_end(key)
            if len(self.entries) > self.capacity:
                self.entries.popitem(last=False)


def hit_ratio(cache, prompts):
    """Each prompt gets its leading keys that are present, and puts the rest."""
    hits = 0
    for keys in prompts:
        count = len(list(itertools.takewhile(bool, cache.contains(keys))))
        hits += cache.get(keys[:count]).count(VALUE)
        cache.put(keys[count:], [VALUE] * (len(keys) - count))
    return hits / sum(map(len, prompts))


def read_prompts():
    if not (path := os.environ.get("GPUPOOL_BENCH_KV_TRACE")):
        raise Skipped("GPUPOOL_BENCH_KV_TRACE does not name the trace")
    lines = Path(path).read_text().splitlines()
    return [[b"%d" % number for number in json.loads(line)["hash_ids"]] for line in lines]


with Results(__file__) as results, results.optional("The hit ratio"):
    prompts = read_prompts()
    for capacity in CAPACITIES:
        with Stage() as stage:
            daemon = stage.host_daemon("1GiB", "--cache-memory", capacity * len(VALUE))
            with Connection(daemon, wants_ring=False) as connection:
                ours = 100 * hit_ratio(DirectCache(connection), prompts)
            assert daemon.api.stats().cache_entries == capacity
        theirs = 100 * hit_ratio(ExactLru(capacity), prompts)
        title = f"Hits with room for {capacity:,} blocks"
        results.compare(title, "%", [ours], "exact LRU", [theirs], (">=", 0.97))
