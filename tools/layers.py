"""Checks that the code's layers point one way, and that no files depend on each other in a circle.

It reads the includes of the C sources, the symbols of the objects in build/, and the imports of the
Python package. docs/design.md says what each layer is for."""

import ast
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# For each file, the files that it uses. Paths are relative to the project's root.
Graph = dict[str, set[str]]


def stack(parent: str, folders: str, *beneath: str) -> dict[str, set[str]]:
    """Layers from the lowest up. Each may use those before it, and all that are `beneath`."""
    paths = [f"{parent}/{folder}" for folder in folders.split()]
    return {path: {*paths[:height], *beneath} for height, path in enumerate(paths)}


PRODUCT = ("common", "server", "client")
PUBLIC, CUDA, RPC = "client/include", "common/cuda", "common/rpc"
RPC_CLIENT, RPC_DIRECT, RPC_SERVER = f"{RPC}/client", f"{RPC}/direct", f"{RPC}/server"
ADAPTERS = {"server/direct", "server/grpc", "server/http", "server/map_socket"}
HANDLERS, SERVICE = "server/handlers", "common/service"
BELOW_ADAPTERS = {"common", SERVICE, "server/base", "server/trust", "server/node"}

# The folders that each layer may use, besides itself. A file's layer is the longest that it is in.
MAY_USE: dict[str, set[str]] = {
    "common": set(),
    CUDA: {"common"},
    SERVICE: {"common"},
    RPC: {"common"},
    RPC_CLIENT: {"common", RPC},
    **stack(RPC, "direct listener server", "common", RPC),
    **stack("server", "base journal pool core", "common", SERVICE),
    "server/vault": {"common", SERVICE, "server/base"},
    "server/vault/program": {"common", SERVICE, "server/base", "server/vault"},
    "server/backend": {"common", CUDA, SERVICE, "server/base"},
    **stack(
        "server", "device trust config node",
        "common", "server/base", "server/journal", "server/pool", "server/core", "server/backend",
        "server/vault", SERVICE,
    ),
    # An adapter reaches a device only through the operations of server/node.
    HANDLERS: BELOW_ADAPTERS | {RPC},
    **{adapter: BELOW_ADAPTERS | {HANDLERS, RPC, RPC_SERVER} for adapter in ADAPTERS},
    "server/direct": BELOW_ADAPTERS | {HANDLERS, RPC, RPC_DIRECT, f"{RPC}/listener"},
    "server/daemon": BELOW_ADAPTERS | ADAPTERS | {
        RPC, RPC_SERVER, "server/backend", "server/device", "server/config", "server/journal",
        "server/vault",
    },
    PUBLIC: set(),
    **stack(
        "client/src", "base calls memory fleet cache api",
        "common", CUDA, RPC, RPC_CLIENT, RPC_DIRECT, PUBLIC,
    ),
    **stack("client/cli", "support commands", "common", CUDA, PUBLIC),
    "client/cli": {"common", PUBLIC, "client/cli/support", "client/cli/commands"},
    "client/dra": {"common", CUDA, RPC, RPC_SERVER, SERVICE, PUBLIC, "client/cli/support"},
    "client/python/native": {"common", PUBLIC},
}  # fmt: skip

# The ledger's files are one data structure, and call each other.
MAY_BE_CIRCULAR = "server/core"
# The folders that are linked into one program, within which a symbol has one meaning.
PROGRAMS = ("server", "client/src", "client/cli", "client/dra", "client/python/native")


def layer_of(path: str) -> str | None:
    return max((layer for layer in MAY_USE if path.startswith(f"{layer}/")), key=len, default=None)


def read_includes(root: Path) -> Graph:
    graph: Graph = {}
    for folder in PRODUCT:
        for path in (root / folder).rglob("*.[ch]"):
            names = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
            places = [base / name for name in names for base in (root, root / PUBLIC, path.parent)]
            graph[str(path.relative_to(root))] = {
                str(place.resolve().relative_to(root)) for place in places if place.is_file()
            }
    return graph


def read_calls(root: Path, build: Path) -> Graph:
    """Which source files use a function or a variable of which others."""
    sources: dict[str, str] = {}  # By object file.
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path, words = Path(entry["file"]).resolve(), entry["command"].split()
        if path.is_relative_to(root) and path.relative_to(root).parts[0] in PRODUCT:
            sources[words[words.index("-o") + 1]] = str(path.relative_to(root))

    command = ["nm", "--print-file-name", "--portability", "--extern-only", *sources]
    listing = subprocess.check_output(command, cwd=build, text=True)
    symbols = re.findall(r"^(.+): (\S+) (\w)", listing, re.MULTILINE)

    graph: Graph = defaultdict(set)
    for program in PROGRAMS:
        linked = [
            (sources[object_file], name, kind)
            for object_file, name, kind in symbols
            if sources[object_file].startswith((f"{program}/", "common/"))
        ]
        homes = {name: source for source, name, kind in linked if kind != "U"}
        for source, name, kind in linked:
            if kind == "U" and name in homes:
                graph[source].add(homes[name])
    return graph


def read_imports(package: Path) -> Graph:
    """Counts the imports inside functions, and those for type checking, too."""
    modules = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    graph: Graph = defaultdict(set)
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                choices = [[alias.name] for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parents = module.split(".")[: -node.level]
                origin = ".".join([*parents, *filter(None, [node.module])])
                choices = [[f"{origin}.{alias.name}", origin] for alias in node.names]
            else:
                continue
            for names in choices:
                found = [m for name in names for m in (name, f"{name}.__init__") if m in modules]
                graph[module].update(found[:1])
    return graph


def wrong_ways(graph: Graph, verb: str) -> Iterator[str]:
    for path, targets in sorted(graph.items()):
        if not (layer := layer_of(path)):
            yield f"{path} is in no layer"
            continue
        for target in sorted(targets):
            if layer_of(target) not in (layer, *MAY_USE[layer]):
                yield f"{path} {verb} {target}, which {layer} may not use"


def circles(graph: Graph, verb: str) -> Iterator[str]:
    """Breaks each circle that it finds, and looks for the next."""
    left = {path: set(targets) for path, targets in graph.items()}
    while True:
        try:
            TopologicalSorter(left).prepare()
            return
        except CycleError as error:
            circle = error.args[1][::-1]
        yield f"a circle: {f' {verb} '.join(circle)}"
        left[circle[0]].remove(circle[1])


def find_faults(root: Path, build: Path) -> Iterator[str]:
    includes, calls = read_includes(root), read_calls(root, build)
    yield from wrong_ways(includes, "includes")
    yield from wrong_ways(calls, "calls")
    yield from circles(includes, "includes")
    yield from circles({p: t for p, t in calls.items() if layer_of(p) != MAY_BE_CIRCULAR}, "calls")
    yield from circles(read_imports(build / "python/gpupool"), "imports")


def main() -> int:
    faults = list(dict.fromkeys(find_faults(ROOT, ROOT / "build")))
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
