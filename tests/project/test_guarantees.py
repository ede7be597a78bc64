"""docs/guarantees.md rests on tests that exist, and gives the bound that is tested."""

import re

from soak import bounds
from support.paths import GIB, KIB, MIB, ROOT

PAGE = (ROOT / "docs/guarantees.md").read_text()


def test_every_guarantee_names_tests_that_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").glob("*/test_*.py"))
    existing = set(re.findall(r"^ *def (test_\w+)", sources, re.M))
    rows = re.findall(r"^\| (?!Guarantee).*", PAGE[: PAGE.index("## The bound")], re.M)
    assert rows and [row for row in rows if "`test_" not in row] == []
    assert set(re.findall(r"`(test_\w+)`", PAGE)) - existing == set()


def amount(text):
    found = re.match(r"([\d,]+) ?(\w*)", text)
    return found and int(found[1].replace(",", "")) * {"KiB": KIB, "MiB": MIB}.get(found[2], 1)


def test_the_bound_is_the_one_that_is_tested():
    section = PAGE[PAGE.index("## The bound") : PAGE.index("## The long runs")]
    rows = re.findall(r"^\| [^|]+ \| (\d[^|]*) \| ([^|]+) \|$", section, re.M)
    tested = [
        (cost, bounds.limit(name) if name.isupper() else None)
        for name, cost in bounds.COSTS.items()
    ]
    assert [(amount(cost), amount(limit)) for cost, limit in rows] == tested
    assert f"{sum(cost * limit for cost, limit in tested if limit) / GIB:.1f} GiB" in section
    assert f"takes {bounds.BASE_BYTES // MIB} MiB" in section
