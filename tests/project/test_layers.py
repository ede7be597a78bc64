"""tools/layers.py finds each kind of fault, in a small tree that is made to have it."""

import json
import runpy

import pytest

from support.paths import ROOT
from support.processes import check

find_faults = runpy.run_path(str(ROOT / "tools/layers.py"))["find_faults"]
PACKAGE = "python/gpupool"


def calls(caller, callee):
    return f"void {callee}(void); void {caller}(void) {{ {callee}(); }}"


def faults_in(root, files):
    files = {"common/text.c": "void text(void) {}"} | files
    commands = []
    for number, (name, text) in enumerate(files.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
        if name.endswith(".c"):
            command = ["cc", f"-I{root}", "-o", f"{root}/{number}.o", "-c", str(path)]
            check(*command)
            commands.append({"file": str(path), "command": " ".join(command)})
    (root / "compile_commands.json").write_text(json.dumps(commands))
    return list(find_faults(root, root))


def test_uses_that_point_down_and_the_circle_of_the_ledger_pass(tmp_path):
    files = {
        "server/core/lease.c": calls("lease", "name"),
        "server/core/name.c": calls("name", "lease"),
        "server/core/lease.h": "",
        "server/node/acquire.c": '#include "server/core/lease.h"\n' + calls("acquire", "lease"),
        "server/grpc/handlers.c": calls("handle", "acquire"),
        f"{PACKAGE}/__init__.py": "from . import _lease",
        f"{PACKAGE}/_lease.py": "import os",
    }
    assert faults_in(tmp_path, files) == []


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"server/stray.h": ""}, "server/stray.h is in no layer"),
        (
            {"server/node/a.h": '#include "common/rpc/server.h"', "common/rpc/server.h": ""},
            "server/node/a.h includes common/rpc/server.h, which server/node may not use",
        ),
        (
            {"server/grpc/a.c": calls("a", "enter"), "server/device/b.c": calls("enter", "text")},
            "server/grpc/a.c calls server/device/b.c, which server/grpc may not use",
        ),
        (
            {"client/src/api/a.c": calls("a", "b"), "client/src/api/b.c": calls("b", "a")},
            "a circle: client/src/api/",
        ),
        ({"common/a.h": '#include "b.h"', "common/b.h": '#include "a.h"'}, "a circle: common/"),
        (
            {
                f"{PACKAGE}/_a.py": "def late():\n    from gpupool._b import name",
                f"{PACKAGE}/_b.py": "from . import _a",
            },
            "a circle: gpupool._",
        ),
    ],
    ids=[
        "no layer",
        "include",
        "call",
        "circle of calls",
        "circle of headers",
        "circle of modules",
    ],
)
def test_a_fault_is_named(tmp_path, files, fault):
    (found,) = faults_in(tmp_path, files)
    assert found.startswith(fault)
