"""Shows that the tests bite: plants faults in a copy of the tree, one at a time.

Each must make its test fail, and that test must pass without it. All are tests that CI runs.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build/planted"
INTEGRATION = "tests/integration/"


class Fault(NamedTuple):
    name: str
    path: str
    right: str
    wrong: str
    test: str
    """A pytest id, or the name of a ctest."""


FAULTS = [
    Fault(
        "a skipped clear",
        "server/core/allocation.c",
        "if (!allocation->dedicated)",
        "if (allocation->dedicated)",
        INTEGRATION + "test_tenants.py::test_the_next_tenant_reads_only_zeros",
    ),
    Fault(
        "a mappable block that is not cleared",
        "server/backend/cuda/dedicated.c",
        "gpu_fill(self, &dedicated->where, 1, 0)",
        "gpu_fill(self, &dedicated->where, 0, 0)",
        "tests/gpu/test_mapping.py::test_scenario",
    ),
    Fault(
        "a missed counter",
        "server/core/lease.c",
        "SUBTRACT(lease->account->used_bytes, total.active_bytes - lease->drawing_bytes);",
        "",
        "sim",
    ),
    Fault(
        "a revived lease",
        "server/core/ledger.c",
        "if (lease->deadline > ledger->now)",
        "if (lease->deadline + lease->ttl > ledger->now)",
        "test_ledger",
    ),
    Fault(
        "an off-by-one range",
        "server/core/allocation.c",
        "range->size_bytes, allocation->spec.size_bytes))",
        "range->size_bytes, allocation->spec.size_bytes + 1))",
        "sim",
    ),
    Fault(
        "a stranger finds a lease",
        "server/node/range_cursor.c",
        "caller_scope(caller)",
        "ALL_TENANTS",
        INTEGRATION + "test_tenants.py::test_no_rpc_reaches_or_reveals_what_is_another_tenants",
    ),
    Fault(
        "an orphan that is forgotten",
        "server/map_socket/map_socket.c",
        "if (is_told)",
        "if (!is_told)",
        INTEGRATION + "test_map_socket.py::test_revoke_reports_what_is_still_mapped_and_by_whom",
    ),
    Fault(
        "a ticket that never expires",
        "server/node/mappings.c",
        "(ttl ? ttl : MAX_TICKET_TTL)",
        "MAX_TICKET_TTL",
        INTEGRATION + "test_map_socket.py::test_wrong_reused_and_expired_tickets_are_refused",
    ),
    Fault(
        "a promise that others can take",
        "server/core/capacity.c",
        "ledger->config.slack_bytes) + promised(ledger);",
        "ledger->config.slack_bytes);",
        "sim",
    ),
    Fault(
        "a free that the library loses",
        "client/src/calls/frees.c",
        "request.n_free_allocation_ids = change->targets.allocations.count;",
        "request.n_free_allocation_ids = change->targets.allocations.count / 2;",
        INTEGRATION + "test_async.py::test_a_free_comes_before_the_next_call_or_soon_by_itself",
    ),
    Fault(
        "a call that overtakes one in doubt",
        "client/src/calls/changes.c",
        "is_in_the_way = true;",
        "is_in_the_way = false;",
        "tests/python/test_python_fences.py"
        "::test_a_piece_in_the_driver_holds_up_its_own_memory_and_nothing_else",
    ),
    Fault(
        "a ring whose position is believed",
        "common/rpc/direct/ring.c",
        "ring->peer_written - ring->read > RING_BYTES",
        "false",
        INTEGRATION + "test_direct_limits.py::test_a_corrupted_ring_is_taken_back",
    ),
    Fault(
        "a direct call that outlasts its rights",
        "server/direct/calls.c",
        "call->refusal = admission_review(&call->caller);",
        "",
        INTEGRATION + "test_direct_calls.py"
        "::test_a_reload_cuts_off_the_calls_and_connections_that_lost_their_right",
    ),
    Fault(
        "a record that is not rewritten",
        "server/core/names.c",
        "record_allocation(ledger, list[i]);",
        "",
        "sim",
    ),
    Fault(
        "holes that a restore does not clear",
        "server/core/restore/restore.c",
        "TRY(restore_retire_holes(restore));",
        "",
        "sim",
    ),
    Fault(
        "a missing commit",
        "server/device/lock.c",
        "ledger_commit_records(&device->ledger);",
        "",
        "sim",
    ),
    Fault(
        "a moved record that is gone for an instant",
        "server/journal/journal.c",
        "store_in_order(&from->stamp, death_stamp(journal->transaction));",
        "store_in_order(&from->stamp, 0);",
        "test_journal",
    ),
    Fault(
        "a descriptor that the vault leaks",
        "server/vault/program/vault.c",
        "close_if_open(&descriptor);",
        "(void)descriptor;",
        "fuzz_vault",
    ),
    Fault(
        "a value that the next owner can read",
        "server/core/cache/pages.c",
        "(struct interval){fragment->offset, fragment->offset + size}",
        "(struct interval){fragment->offset, fragment->offset + size / 2 + 1}",
        "sim",
    ),
    Fault(
        "a cleared namespace that a restart brings back",
        "server/core/cache/namespaces.c",
        "journal_erase(ledger->journal, &name_space->record);",
        "if (name_space->references == 0) journal_erase(ledger->journal, &name_space->record);",
        "sim",
    ),
    Fault(
        "a restore that releases the old journal's entries",
        "server/core/restore/pools.c",
        "heap == HEAP_DEVICE ? plan_excess(",
        "heap == HEAP_COUNT ? plan_excess(",
        "sim",
    ),
]


def succeeds(*command: str) -> bool:
    return subprocess.run(command, cwd=COPY, capture_output=True).returncode == 0


def passes(test: str) -> bool:
    if not succeeds("cmake", "--build", "build"):
        sys.exit(f"{COPY} does not build")
    if "::" in test:
        return succeeds(sys.executable, "-m", "pytest", "-x", test)
    return succeeds("ctest", "--preset", "release", "--no-tests=error", "-R", f"^{test}$")


def main() -> int:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns("build", ".deps", ".git"))
    (COPY / ".deps").symlink_to(ROOT / ".deps")
    succeeds("cmake", "--preset", "release")
    for test in dict.fromkeys(fault.test for fault in FAULTS):
        if not passes(test):
            sys.exit(f"{test} fails with no fault planted")

    missed = 0
    for fault in FAULTS:
        path = COPY / fault.path
        original = path.read_text()
        if original.count(fault.right) != 1:
            sys.exit(f"{fault.path} no longer has one place for {fault.name}")
        path.write_text(original.replace(fault.right, fault.wrong))
        is_missed = passes(fault.test)
        path.write_text(original)
        missed += is_missed
        print(f"{fault.name}: {'MISSED' if is_missed else 'caught'} by {fault.test}", flush=True)
    shutil.rmtree(COPY)
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
