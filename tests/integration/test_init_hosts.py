"""A client can connect under every name that gpupool init accepts."""

import pytest

from support.paths import CLI
from support.processes import check, run


@pytest.mark.parametrize(
    "host",
    ["*.internal", "*.internal.", "*", "*.*.a.test", "a*.b.test", "a.*.test", "unix", "0::0"],
)
def test_a_name_that_no_client_could_use_is_refused(folder, host):
    result = run(CLI, "init", folder / "pool", "--host", "a.test", host)
    assert result.returncode == 2 and "--host: " in result.stderr
    assert not (folder / "pool").exists()


def test_every_accepted_name_passes_the_handshake(folder, launch):
    names = {
        "*.gpus.internal": "one.gpus.internal",
        "Node_1.": "node_1",
        "dns": "dns",
        "1.2.3.4a": "1.2.3.4a",
        "2001:0DB8:0:0:0:0:0:01": "[2001:0DB8:0:0:0:0:0:01]",
        "::ffff:102:304": "[::ffff:102:304]",
    }
    check(CLI, "init", folder, "--host", "\n".join(names))
    daemon = launch(
        *("--backend", "host", "--config", folder / "gpupoold.ini", "--listen", "127.0.0.1:0")
    )
    for name in names.values():
        check(
            *(CLI, "devices", "--server", daemon.tcp_address),
            GPUPOOL_TLS_CA=folder / "ca.crt",
            GPUPOOL_TOKEN_FILE=folder / "admin.token",
            GPUPOOL_TLS_SERVER_NAME=name,
        )
