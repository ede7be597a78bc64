"""The commands and settings in the engines' guides, which the tests use as a reader would."""

import json
import re

from support.paths import ROOT

SHOWN_SERVERS = "gpu1:7411,gpu2:7411"


def guide_block(page, start):
    """The page's one shell block that starts so."""
    blocks = re.findall(r"^```sh\n(.*?)\n^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    (found,) = [block for block in blocks if block.startswith(start)]
    return found


def guide_json(page, start, servers):
    """The JSON in that block, with these servers."""
    text = re.search(r"'(\{.*\})'", guide_block(page, start), re.S)[1]
    assert SHOWN_SERVERS in text
    return json.loads(text.replace(SHOWN_SERVERS, servers))


def lmcache_adapter(servers):
    return guide_json("lmcache.md", "ADAPTER=", servers)


def sglang_extra_config(servers):
    return guide_json("sglang.md", "python -m sglang.launch_server", servers)
