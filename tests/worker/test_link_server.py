import threading
from queue import SimpleQueue

import grpc
import pytest

from baton.protocol import link
from baton.protocol.messages import Cancel, Update
from baton.worker import link_server
from baton.worker.link_server import LinkServer
from tests.simulation.rig import BOTH, Rig


class Recorder:
    def __init__(self):
        self.calls = SimpleQueue()
        self.load = Rig(BOTH).workers[0].load

    def attach(self, router):
        self.calls.put("attach")

    def detach(self, router):
        self.calls.put("detach")

    def command(self, router, commands):
        self.calls.put(commands)


@pytest.fixture
def served():
    worker, hang_up = Recorder(), threading.Event()
    server = LinkServer(worker, "w-1", "127.0.0.1", "secret")
    server.start()

    def commands():
        yield link.encode([Cancel(5)])
        hang_up.wait()

    def attach(secret="secret", worker_id="w-1"):
        metadata = [(link.SECRET_KEY, secret), (link.WORKER_ID_KEY, worker_id)]
        call = channel.stream_stream(f"/{link.SERVICE}/{link.ATTACH}")
        return call(commands(), metadata=metadata, timeout=60)

    with grpc.insecure_channel(server.address, link.CHANNEL_OPTIONS) as channel:
        yield worker, server, attach
        hang_up.set()
    server.stop()


@pytest.mark.parametrize("wrong", [{"secret": "guess"}, {"secret": ""}, {"worker_id": "w-0"}])
def test_only_this_clusters_routers_reach_this_incarnation(served, wrong):
    worker, _, attach = served
    with pytest.raises(grpc.RpcError) as refusal:
        next(attach(**wrong))
    assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    assert worker.calls.empty()


def test_a_quiet_link_beats_and_a_closed_one_detaches(served):
    worker, _, attach = served
    call = attach()
    assert link.decode_updates(next(call)) == [Update(load=worker.load())]
    call.cancel()
    assert [worker.calls.get(timeout=30) for _ in range(3)] == ["attach", [Cancel(5)], "detach"]


def test_a_router_that_stops_reading_is_dropped(served, monkeypatch):
    monkeypatch.setattr(link_server, "_MAX_UNSENT", 10)
    worker, server, attach = served
    _unread = attach()
    assert [worker.calls.get(timeout=30) for _ in range(2)] == ["attach", [Cancel(5)]]
    for _ in range(5000):
        server.deliver(0, Update(cached=[bytes(1 << 16)]))
    assert worker.calls.get(timeout=30) == "detach"
