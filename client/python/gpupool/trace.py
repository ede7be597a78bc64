"""Turns a PyTorch memory snapshot into a trace for `gpupool replay`.

Record one with torch.cuda.memory._record_memory_history(), and save it with
torch.cuda.memory._dump_snapshot(). Nothing in the file is executed.
"""

import argparse
import pickle
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

__all__ = ["convert"]


class _DataOnly(pickle.Unpickler):
    """A pickle can call only what it has looked up, and a snapshot looks up nothing."""

    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module + '.' + name!a}, not just plain data")


def _load(path: Path) -> tuple[list[Any], list[Any]]:
    """The segments, and each device's history."""
    with path.open("rb") as file:
        try:
            snapshot = _DataOnly(file).load()
        # A damaged pickle can raise nearly anything.
        except Exception as error:
            raise ValueError(f"not a memory snapshot: {str(error) or repr(error)}") from error
    # torch.cuda.memory_snapshot() gives the segments alone.
    if isinstance(snapshot, list):
        return snapshot, []
    if not isinstance(snapshot, dict) or not snapshot.keys() & {"segments", "device_traces"}:
        raise ValueError("not a memory snapshot: it has neither segments nor device_traces")
    return snapshot.get("segments", []), snapshot.get("device_traces", [])


def _number(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        raise TypeError("a size, an address or a device is not a whole number")
    return value


def _choose_device(segments: list[Any], histories: list[Any], wanted: int | None) -> int:
    used = {_number(segment.get("device", 0)) for segment in segments}
    used |= {device for device, history in enumerate(histories) if history}
    if wanted is None and len(used) == 1:
        return used.pop()
    if wanted in used:
        return wanted
    if not used:
        raise ValueError("the snapshot is empty")
    listed = ", ".join(map(str, sorted(used)))
    raise ValueError(f"choose one of the snapshot's devices with --device: {listed}")


def _final_blocks(segments: list[Any], device: int) -> Iterator[tuple[int, int]]:
    """The address and size of each block that was live when the snapshot was taken."""
    for segment in segments:
        if segment.get("device", 0) != device:
            continue
        address = _number(segment["address"])
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                yield address, _number(block.get("requested_size") or block["size"])
            address += _number(block["size"])


def _events(history: list[Any]) -> Iterator[tuple[bool, int, int]]:
    """For each event: whether it allocates, the address and the size."""
    # Until its free completes, another stream still uses a block. Old snapshots have only "free".
    for entry in history:
        if entry["action"] in ("alloc", "free_completed", "free"):
            yield entry["action"] == "alloc", _number(entry["addr"]), _number(entry["size"])


def _with_earlier_blocks(
    events: list[tuple[bool, int, int]], final_blocks: dict[int, int]
) -> list[tuple[bool, int, int]]:
    """A history starts late or keeps only its tail, so some blocks were live before it."""
    earlier, seen = {}, set()
    for allocates, address, size in events:
        if not allocates and address not in seen:
            earlier[address] = size
        seen.add(address)
    earlier |= {address: size for address, size in final_blocks.items() if address not in seen}
    return [(True, address, size) for address, size in sorted(earlier.items())] + events


def _lines(events: list[tuple[bool, int, int]]) -> list[str]:
    lines = []
    live: dict[int, tuple[int, int]] = {}
    count = live_bytes = peak = 0
    for allocates, address, size in events:
        # An address that is given out again was freed, even if recording was off just then.
        if address in live:
            number, freed = live.pop(address)
            lines.append(f"f {number}")
            live_bytes -= freed
        if allocates and size:
            live[address] = count, size
            lines.append(f"a {count} {size}")
            count += 1
            live_bytes += size
            peak = max(peak, live_bytes)
    return [f"# {len(lines)} events; peak live bytes: {peak}", *lines]


def convert(snapshot: str | Path, device: int | None = None) -> str:
    """The trace of one device. Raises ValueError if the file is not a snapshot that has it."""
    segments, histories = _load(Path(snapshot))
    try:
        device = _choose_device(segments, histories, device)
        events = list(_events(histories[device])) if device < len(histories) else []
        lines = _lines(_with_earlier_blocks(events, dict(_final_blocks(segments, device))))
    except KeyError as error:
        raise ValueError(f"not a memory snapshot: an entry lacks {error}") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"not a memory snapshot: {error}") from error
    note = "" if events else ", which has no history: these are its live blocks"
    return "\n".join([f"# Device {device} of a PyTorch memory snapshot{note}.", *lines, ""])


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpupool.trace", description=__doc__)
    parser.add_argument("snapshot", type=Path)
    parser.add_argument("--device", type=int, help="which GPU, if the snapshot has several")
    parser.add_argument("--output", "-o", type=Path, help="default: standard output")
    options = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        trace = convert(options.snapshot, options.device)
        if not options.output:
            sys.stdout.write(trace)
        elif options.output.exists() and options.output.samefile(options.snapshot):
            raise ValueError("the trace would overwrite the snapshot")
        else:
            options.output.write_text(trace)
    except ValueError as error:
        sys.exit(f"gpupool.trace: {options.snapshot}: {error}")
    except OSError as error:
        sys.exit(f"gpupool.trace: {error}")


if __name__ == "__main__":
    _main()
