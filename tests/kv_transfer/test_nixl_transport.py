"""Real NIXL, between two processes."""

import multiprocessing
import time

import numpy as np
import pytest

from baton.engine.plan import KvRegion
from baton.kv_transfer.actions import StartRead
from baton.kv_transfer.nixl_transport import NixlTransport
from baton.protocol.errors import UserError

BLOCKS, BLOCK_BYTES = 8, 1 << 14


def open_transport(name, first_value, backend="UCX"):
    """Each block of the pool, and then of the host tier, is filled with its own number."""
    values = np.arange(first_value, first_value + 2 * BLOCKS + 1, dtype=np.uint8)
    memory = np.repeat(values[:, None], BLOCK_BYTES, axis=1)
    pool, host, scratch = (
        KvRegion(memory[first:].ctypes.data, blocks, BLOCK_BYTES, None)
        for first, blocks in ((0, BLOCKS), (BLOCKS, BLOCKS), (2 * BLOCKS, 1))
    )
    return NixlTransport(name, backend, [[pool], [host]], scratch), memory


def lend(pipe):
    transport, _memory = open_transport("lender", 100)
    pipe.send(transport.endpoint)
    transport.connect("reader", pipe.recv())
    while not pipe.poll(0.001):
        transport.ended_reads()
        for peer, message in transport.receive():
            transport.send(peer, message.upper())


def until(poll):
    deadline = time.monotonic() + 30
    while not (result := poll()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return result


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


def test_messages_and_blocks_cross_and_a_dead_peer_fails_a_read():
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    lender = context.Process(target=lend, args=(there,), daemon=True)
    lender.start()
    try:
        transport, memory = open_transport("reader", 0)
        here.send(transport.endpoint)
        transport.connect("lender", here.recv())
        transport.send("lender", b"hello")
        assert until(transport.receive) == [("lender", b"HELLO")]
        until(lambda: not transport.ended_reads() and not transport.reading)
        assert transport.link_bytes_per_s["lender"] > 0

        transport.start_read(StartRead(7, "lender", [2, 3, 6, BLOCKS + 1], [4, 5, 0, 7]))
        assert until(transport.ended_reads) == [(7, True)]
        expected = [106, 1, 2, 3, 102, 103, 6, 100 + BLOCKS + 1]
        assert [set(block) for block in memory[:BLOCKS]] == [{value} for value in expected]
    finally:
        lender.kill()
        lender.join()
    for lease in (8, 9):
        transport.start_read(StartRead(lease, "lender", [0], [1]))
        assert until(transport.ended_reads) == [(lease, False)]
        transport.send("lender", b"anyone there?")
    transport.disconnect("lender")
    assert transport.link_bytes_per_s == {}


def test_an_unknown_backend_is_refused_by_name():
    with pytest.raises(UserError, match=r"transfer\.backend is 'PIGEON'.*UCX"):
        open_transport("alone", 0, "PIGEON")
