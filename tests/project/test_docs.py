"""Every example in the docs compiles or runs, and the references leave nothing out.

A block is skipped only where the line before it is <!-- not run: REASON -->.
"""

import os
import re

import pytest

from support.paths import ROOT
from support.processes import check, tool

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    for page in PAGES:
        pattern = rf"^(<!-- not run: .*? -->\n)?```{language}\n(.*?)^```"
        for number, (skip, code) in enumerate(re.findall(pattern, page.read_text(), re.M | re.S)):
            if not skip:
                yield pytest.param(code, id=f"{page.stem}-{number}")


@pytest.fixture
def shell(prefix, installed, launch, tmp_path):
    """Runs a script as a user who has installed gpupool and has a daemon running."""
    daemon = launch("--backend", "host", "--host-memory", "4GiB")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return lambda script: check(
        *("bash", "-euo", "pipefail", "-c", f"cd {tmp_path}\n{script}"),
        PATH=f"{prefix}/bin:{os.environ['PATH']}",
        GPUPOOL_SERVERS=daemon.address,
        **installed,
    )


@pytest.mark.parametrize("code", list(examples("c")))
def test_c_example(shell, tmp_path, code):
    (tmp_path / "example.c").write_text(code)
    shell("cc -Wall -Wextra -Werror example.c $(pkg-config --cflags --libs gpupool) && ./a.out")


@pytest.mark.parametrize("code", list(examples("sh")))
def test_shell_example(shell, code):
    if "grpcurl" in code:
        tool("grpcurl")
    output = shell(code)
    for promised in re.findall(r"# prints: (.*)", code):
        assert promised in output


@pytest.mark.parametrize(
    ("pattern", "page"),
    [
        (r"function (\w+)", "c-api.md"),
        (r"constant GPUPOOL_(?!DEVICE_[CU]|HEAP_|EVENT_|OPEN_|ROLE_|UNLIMITED)(\w+)", "c-api.md"),
        (r"rpc \S+\.(\w+):", "wire.md"),
        (r"field gpupool.v1.MemoryStats.(\w+)", "counters.md"),
        (r"flag gpupoold (\S+)", "daemon.md"),
        (r"flag gpupool (?:\w+ )?(--\S+)", "cli.md"),
        (r"flag gpupool (\w+) ", "cli.md"),
    ],
)
def test_the_reference_is_complete(pattern, page):
    names = re.findall(f"^{pattern}", (ROOT / "tests/project/interface.txt").read_text(), re.M)
    text = (ROOT / "docs" / page).read_text()
    assert names and [name for name in names if not re.search(rf"[` ]{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
