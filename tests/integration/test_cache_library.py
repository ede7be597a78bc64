"""The cache through the C library. tests/python has the rest of what the library does with it."""

import pytest

from support.processes import run_scenario


@pytest.mark.transports
def test_the_cache_keeps_values_in_pieces(host):
    run_scenario("the_cache_keeps_values_in_pieces", host)


@pytest.mark.transports("socket", "grpc")
def test_batches_end_while_their_server_hangs(host):
    run_scenario("batches_end_while_their_server_hangs", host, GPUPOOL_TIMEOUT="1h")
