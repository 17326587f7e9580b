from unittest.mock import Mock

import pytest

from baton.kv_transfer import wire
from baton.kv_transfer.exchange import Exchange
from baton.protocol.settings.worker import WorkerSettings

MIB = 1 << 20


@pytest.mark.parametrize(
    ("rates", "slice_bytes", "blocks"),
    [
        ({}, None, 256),
        ({"p": 1e8}, None, 256),
        ({"p": 2e4 * MIB}, None, 1000),
        ({"p": 1e12}, MIB, 1),
    ],
)
def test_a_fast_link_is_read_in_larger_slices(rates, slice_bytes, blocks):
    offered = list(range(2000))
    transport = Mock(link_bytes_per_s=rates, ended_reads=list)
    transport.receive.return_value = [("p", wire.encode(wire.Offer(7, 0, offered, True)))]
    settings = WorkerSettings(transfer={"slice_bytes": slice_bytes})
    exchange = Exchange(transport, settings, MIB, lambda: 0.0)
    exchange.turn([lambda it, now: it.receiving.expect(7, "p", now)], stalled=False)
    exchange.turn([lambda it, now: it.receiving.read_into(7, 0, offered, now)], stalled=False)
    assert transport.start_read.call_args.args[0].sources == offered[:blocks]
