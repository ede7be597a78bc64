"""The examples of docs/python.md. tests/pytorch runs those that need PyTorch."""

import inspect

import pytest

import gpupool
from support.paths import ROOT
from support.python import check_example, doc_examples


@pytest.mark.parametrize("code", doc_examples(with_torch=False), ids=lambda _: "")
def test_example(host, tmp_path, code):
    check_example(code, host, tmp_path)


def test_every_method_is_mentioned():
    text = (ROOT / "docs/python.md").read_text()
    for kind in gpupool.Client, gpupool.Device, gpupool.Lease, gpupool.Buffer, gpupool.Name:
        methods = [name for name, _ in inspect.getmembers(kind, callable) if name[0] != "_"]
        assert [name for name in methods if f"`{name}`" not in text] in ([], ["close"])
