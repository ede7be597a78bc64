"""The built Python package, in this process and in others."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import textwrap

from support.paths import BUILD, ROOT
from support.processes import check, environment, library_settings

PACKAGE = BUILD / "python"
EXAMPLE_PAGES = ("python.md", "models.md", "counters.md")


def use_package():
    if str(PACKAGE) not in sys.path:
        sys.path.insert(0, str(PACKAGE))


@functools.cache
def package_settings():
    """The environment in which another Python imports it, even if it was built with ASan."""
    path = os.pathsep.join(filter(None, [str(PACKAGE), os.environ.get("PYTHONPATH")]))
    asan = re.search(r"libasan\S* => (\S+)", check("ldd", PACKAGE / "gpupool/_native.abi3.so"))
    sanitized = {"LD_PRELOAD": asan[1], "ASAN_OPTIONS": "detect_leaks=0"} if asan else {}
    return {"PYTHONPATH": path} | sanitized


def start_python(code, daemon, *arguments, prefix=(), **settings):
    """Starts a program that has imported gpupool, with pipes to all three of its streams."""
    source = "import gpupool, os, sys\n" + textwrap.dedent(code)
    return subprocess.Popen(
        [*prefix, sys.executable, "-u", "-c", source, *map(str, arguments)],
        env=environment(**library_settings(daemon) | package_settings() | settings),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def check_python(code, daemon, *arguments, **settings):
    """The output of a program that must end well and without a word on stderr."""
    with start_python(code, daemon, *arguments, **settings) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, ""), output + errors
    return output


def doc_examples(with_torch):
    pattern = r"^(<!-- not run: .*? -->\n)?```python\n((?s:.*?))^```"
    paths = [*(ROOT / "docs" / name for name in EXAMPLE_PAGES), *sorted(ROOT.glob("docs/guides/*"))]
    pages = [path.read_text() for path in paths]
    blocks = re.findall(pattern, "".join(pages), re.M)
    found = [code for skip, code in blocks if not skip and ("torch" in code) == with_torch]
    assert found
    return found


def check_example(code, daemon, folder):
    (folder / "example.py").write_text(code)
    with contextlib.chdir(folder):
        output = check(
            sys.executable, "example.py", **library_settings(daemon), **package_settings()
        )
    assert output.splitlines() == re.findall(r"# prints: (.*)", code)
