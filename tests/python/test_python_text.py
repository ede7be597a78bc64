"""Text reaches the library whole or not at all."""

import pytest

import gpupool

TEXT = "0\0two"

CALLS = {
    "servers": lambda *_: gpupool.connect("unix:/" + TEXT),
    "token": lambda *_: gpupool.connect("unix:/none", token=TEXT),
    "token_file": lambda *_: gpupool.connect("unix:/none", token_file=TEXT),
    "device": lambda client, _: client.device(TEXT),
    "fit": lambda client, _: client.fits(1, name=TEXT),
    "key": lambda client, _: client.device().lease(labels={TEXT: "a"}),
    "value": lambda client, _: client.device().lease(labels={"a": TEXT}),
    "delete_name": lambda client, _: client.device().delete_name(TEXT),
    "tenant": lambda client, _: client.device().delete_name("a", tenant=TEXT),
    "label": lambda _, lease: lease.alloc(1, label=TEXT),
    "open_name": lambda _, lease: lease.open_name(TEXT),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_nul_is_refused(client, lease, call):
    with pytest.raises(gpupool.InvalidArgumentError, match="NUL"):
        CALLS[call](client, lease)
