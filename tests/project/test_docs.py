"""Every example in the docs compiles or runs, and the references leave nothing out.

- A block is skipped only where the line before it is <!-- not run: REASON -->.
- A comment `# prints: TEXT` promises that the command which it follows prints that text.
- A block of the language `output` promises that the shell block before it prints each of its lines,
  apart from what VARYING matches. A line of `...` stands for lines that are left out.
- A guide's shell blocks run in one shell, from the top. Its C blocks are files, each of which has
  its name in its first line. On any other page, each block runs by itself.
- The daemon serves host memory, unless the page has <!-- simulated GPUs: MODELS -->.

tests/support/python.py finds the Python examples.
"""

import contextlib
import os
import re
import socket

import pytest

from support.paths import ROOT
from support.processes import check, run, tool

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
OTHER_PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BORDER = "end-of-one-command"
# Ids, times, durations, UUIDs, addresses, paths and the labels that name a process.
VARYING = (
    r"\b\d{10,}\b|\S+T[\d:.]+Z|\b[\d.]+m?s\b|[CG]PU-[\w-]+|(unix|localhost):\S+|(?<!\S)/\S+"
    r"|(host|pid)=[^,\s]+"
)


def blocks(page, language):
    """Each block that is to run, with the output that the page shows for it."""
    pattern = rf"^(<!-- not run: [^\n]* -->\n)?```{language}\n(.*?)^```(?:\s*```output\n(.*?)^```)?"
    found = re.findall(pattern, page.read_text(), re.M | re.S)
    return [(code, shown) for skip, code, shown in found if not skip]


def examples(language):
    for page in OTHER_PAGES:
        for number, block in enumerate(blocks(page, language)):
            yield pytest.param(page, block, id=f"{page.stem}-{number}")


@pytest.fixture
def shell(page, prefix, installed, launch, tmp_path):
    """Runs a script as a user who has installed gpupool and has a daemon running."""
    if simulated := re.search(r"<!-- simulated GPUs: (\S+) -->", page.read_text()):
        daemon = launch("--simulate", simulated[1])
    else:
        daemon = launch("--backend", "host", "--host-memory", "4GiB")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    opening = f"""
        cd {tmp_path}
        exec 2>&1
        unset CUDA_VISIBLE_DEVICES
        trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
    """
    return lambda script: check(
        *("bash", "-euo", "pipefail", "-c", opening + script),
        PATH=f"{prefix}/bin:{os.environ['PATH']}",
        GPUPOOL_SERVERS=daemon.address,
        **installed,
    )


@pytest.mark.parametrize(("page", "block"), list(examples("c")))
def test_c_example(shell, tmp_path, block):
    (tmp_path / "example.c").write_text(block[0])
    shell("cc -Wall -Wextra -Werror example.c $(pkg-config --cflags --libs gpupool) && ./a.out")


def commands_of(code):
    """Cuts a script where bash sees the end of a command."""
    command = ""
    for line in code.splitlines(keepends=True):
        command += line
        if not line.endswith("\\\n") and not run("bash", "-n", stdin_text=command).stderr:
            yield command
            command = ""
    assert not command


def steady_lines(text):
    return [" ".join(re.sub(VARYING, "*", line).split()) for line in text.splitlines()]


def broken_promises(shell, shell_blocks):
    """Runs the blocks in one shell, and gives what they promise to print and do not."""
    commands = [list(commands_of(code)) for code, _ in shell_blocks]
    script = "".join(f"{command}echo {BORDER}\n" for block in commands for command in block)
    outputs = iter(shell(script).split(f"{BORDER}\n"))
    broken = []
    for block, (_, shown) in zip(commands, shell_blocks, strict=True):
        printed = ""
        for command in block:
            output = next(outputs)
            broken += [
                text for text in re.findall(r"# prints: (.*)", command) if text not in output
            ]
            printed += output
        print(printed)
        known = {"", "...", *steady_lines(printed)}
        broken += [line for line in steady_lines(shown) if line not in known]
    return broken


@pytest.mark.parametrize("page", [ROOT / "CHANGELOG.md"])
def test_a_promise_is_kept_only_by_its_own_command(shell):
    code = """
        echo one    # prints: two
        echo two \\
            three |
            cat     # prints: two three
        echo four   # prints: three
    """
    assert broken_promises(shell, [(code.rstrip(" "), "")]) == ["two", "three"]


@pytest.mark.parametrize("page", [ROOT / "CHANGELOG.md"])
def test_shown_output_must_come_from_its_own_block(shell):
    first = ("echo lease 1234567890123 has 2GiB\n", "lease 9876543210987  has 2GiB\n...\nlater\n")
    second = ("echo later; echo 3GiB\n", "4GiB\n")
    assert broken_promises(shell, [first, second]) == ["later", "4GiB"]


@pytest.mark.parametrize(("page", "block"), list(examples("sh")))
def test_shell_example(shell, block):
    if "grpcurl" in block[0]:
        tool("grpcurl")
    assert broken_promises(shell, [block]) == []


def on_free_ports(shell_blocks):
    """Another daemon may have the usual ports."""
    with contextlib.ExitStack() as stack:
        for usual in "localhost:7411", "localhost:7412":
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            free = f"localhost:{listener.getsockname()[1]}"
            shell_blocks = [(code.replace(usual, free), shown) for code, shown in shell_blocks]
    return shell_blocks


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_guide(page, shell, tmp_path):
    for code, _ in blocks(page, "c"):
        (tmp_path / re.match(r"/\* (\w+\.c)", code)[1]).write_text(code)
    assert broken_promises(shell, on_free_ports(blocks(page, "sh"))) == []


@pytest.mark.parametrize(
    ("pattern", "page"),
    [
        (r"function (\w+)", "c-api.md"),
        (r"constant GPUPOOL_(?!DEVICE_[CU]|HEAP_|EVENT_|OPEN_|ROLE_|UNLIMITED)(\w+)", "c-api.md"),
        (r"rpc \S+\.(\w+):", "wire.md"),
        (r"field gpupool.v1.MemoryStats.(\w+)", "counters.md"),
        (r"flag gpupoold (\S+)", "daemon.md"),
        (r"flag gpupool-vault (\S+)", "restarts.md"),
        (r"flag gpupool (?:\w+ )?(--\S+)", "cli.md"),
    ],
)
def test_the_reference_is_complete(pattern, page):
    names = re.findall(f"^{pattern}", (ROOT / "tests/project/interface.txt").read_text(), re.M)
    text = (ROOT / "docs" / page).read_text()
    missing = [name for name in names if not re.search(rf"[` ](GPUPOOL_)?{name}\b", text)]
    assert names and missing == []


def test_the_table_of_commands_is_complete():
    interface = (ROOT / "tests/project/interface.txt").read_text()
    commands = set(re.findall(r"^flag gpupool (\w+) ", interface, re.M))
    table = (ROOT / "docs/cli.md").read_text().split("| Command |")[1].split("\n\n")[0]
    assert commands and commands - set(re.findall(r"`(\w+)", table)) == set()


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", OTHER_PAGES + GUIDES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["docs/design.md", "CONTRIBUTING.md"])
def test_the_files_and_functions_that_a_developers_page_names_exist(page):
    text = (ROOT / page).read_text()
    paths = re.findall(r"`((?:client|common|proto|server|tests|tools)/[\w./]*)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    sources = (
        path for top in ("client", "common", "server") for path in (ROOT / top).rglob("*.[ch]")
    )
    known = set(re.findall(r"\w+", "".join(path.read_text() for path in sources)))
    names = re.findall(r"`([a-zA-Z]+_\w+)`", text)
    assert names and [name for name in names if name not in known] == []
