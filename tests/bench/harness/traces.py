"""The recorded workloads."""

import struct

from support.paths import DEMO_TRACE, TRACES

ALIGNMENT = 256


class Trace:
    """`events` are those of programs/events.h; what the trace leaves live is freed at its end."""

    def __init__(self, path):
        self.path, self.name, self.events, self.peak_bytes = path, path.stem, [], 0
        live, spare_slots, live_bytes = {}, [], 0
        lines = (line.split("#")[0].split() for line in path.read_text().splitlines())
        for verb, block, *rest in filter(None, lines):
            if verb == "a" and (size := int(rest[0])):
                slot = spare_slots.pop() if spare_slots else len(live)
                live[block] = slot, size
                self.events.append((slot, -(-size // ALIGNMENT) * ALIGNMENT))
                live_bytes += size
                self.peak_bytes = max(self.peak_bytes, live_bytes)
            elif verb == "f" and block in live:
                slot, size = live.pop(block)
                spare_slots.append(slot)
                self.events.append((slot, 0))
                live_bytes -= size
        self.events += [(slot, 0) for slot, _ in live.values()]

    def pack(self, folder):
        path = folder / f"{self.name}.events"
        path.write_bytes(b"".join(struct.pack("QQ", *event) for event in self.events))
        return path


def load_traces():
    return [Trace(path) for path in sorted(TRACES.glob("*.trace")) or [DEMO_TRACE]]
