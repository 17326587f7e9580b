"""A router under strain: overload, bad clients, lost workers, and its own start and end."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import httpx
import openai
import pytest

from baton.client import CallError
from baton.protocol.errors import UserError
from baton.protocol.settings import Settings
from baton.router import http_server
from baton.router.admission import Admission
from baton.router.errors import RequestError
from baton.router.service import Service
from tests.router.fake_worker import counting
from tests.router.served import Served, run, spec_of, start, wait_until


def send_raw(served, **fields):
    """Send a request from a client that never reads."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", served.router.http_port))
    body = json.dumps({"prompt": "a"} | fields)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    client.sendall((head + body).encode())
    return client


def fill(admission, tenant, priority=0):
    admitted = 0
    with pytest.raises(RequestError):
        while admission.admit(tenant, 1, priority, workers=1):
            admitted += 1
    return admitted


def test_no_key_can_take_all_the_room_and_priority_is_refused_last():
    admission = Admission(max_waiting=96)
    assert [fill(admission, b"a", priority) for priority in (-1, 0, 1)] == [24, 24, 24]
    assert fill(admission, b"b") == 12


def test_overload_is_refused_with_a_hint_and_admitted_requests_finish(folder):
    with Served(folder, admission={"max_waiting": 8}) as served, ThreadPoolExecutor() as pool:
        served.worker.held = True
        admitted = [pool.submit(served.grpc.complete, "a", max_tokens=3) for _ in range(4)]
        wait_until(lambda: served.value("baton_waiting_choices") == 4)
        with pytest.raises(openai.RateLimitError) as http:
            served.openai.chat.completions.create(
                model="tiny", messages=[{"role": "user", "content": ""}]
            )
        assert http.value.response.headers["retry-after"] == "1"
        with pytest.raises(CallError) as rpc:
            served.grpc.complete("a")
        assert (rpc.value.code, rpc.value.retry_after_s) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
        served.worker.held = False
        assert [len(future.result().token_ids) for future in admitted] == [3] * 4
        assert served.value("baton_requests_total", outcome="rate_limit_exceeded") == 2
        assert served.value("baton_waiting_choices") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("held", [False, True])
def test_a_client_that_hangs_up_has_its_job_cancelled(served, stream, held):
    served.worker.held, served.worker.step_s = held, 0.01
    with send_raw(served, max_tokens=30_000, stream=stream):
        wait_until(lambda: served.worker.running)
    wait_until(lambda: not served.worker.running)
    assert served.value("baton_waiting_choices") == 0


def test_clients_that_read_nothing_are_dropped_and_stall_no_one(folder):
    bulky = {"max_tokens": 40_000, "n": 16, "logprobs": 20}
    with Served(folder, limits={"unread_tokens": 200, "client_stall_s": 2}) as served:
        served.worker.step_s = 0.002
        unread = served.grpc.generate("a", **bulky)
        next(unread)
        with send_raw(served, stream=True, **bulky):
            wait_until(lambda: len(served.worker.submitted) == 32)
            assert len(served.grpc.complete("b", max_tokens=50).token_ids) == 50
            wait_until(
                lambda: not served.worker.running and not served.value("baton_open_requests")
            )
        assert served.value("baton_requests_total", outcome="slow_client") == 2
        with pytest.raises(CallError):
            list(unread)


def test_headers_that_are_endless_or_never_finished_end_the_connection(served, monkeypatch):
    address = ("127.0.0.1", served.router.http_port)
    with socket.create_connection(address, 30) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /health HTTP/1.1\r\nlong: " + b"a" * (32 << 20))
    monkeypatch.setattr(http_server, "_IDLE_S", 0.05)
    for sent in (b"", b"GET /health HTTP/1.1\r\n"):
        with socket.create_connection(address, 30) as client, suppress(ConnectionError):
            client.sendall(sent)
            assert client.recv(1) == b""


def test_a_stream_goes_on_unchanged_when_its_worker_restarts(folder):
    with Served(folder) as served:
        worker = served.worker
        worker.script = lambda job: (t if i < 5 else None for i, t in enumerate(counting(job)))
        pieces = served.grpc.generate([30], max_tokens=10)
        tokens = []
        while len(tokens) < 5:
            tokens += next(pieces).token_ids
        run(worker.stop())
        wait_until(lambda: served.http.get("/health").status_code == 503)
        run(worker.start(worker.port))
        assert tokens + [t for piece in pieces for t in piece.token_ids] == list(range(101, 111))
        assert served.value("baton_failovers_total", cause="lost") == 1


def test_inspection_covers_every_listed_worker_and_metrics_merge_by_family(folder):
    with Served(folder, workers=3) as served:
        run(served.workers[2].stop())
        found = run(served.router.inspect(5))
        assert [name for name, inspection in found.items() if inspection is None] == ["w2"]
        [family] = [family for family in served.scrape() if family.name == "baton_fake"]
        assert {sample.labels["worker"] for sample in family.samples} == {"w0", "w1"}


def test_draining_turns_health_down_but_serves_the_connections_that_are_open(folder):
    with (
        Served(folder) as served,
        ThreadPoolExecutor() as pool,
        httpx.Client(base_url=served.url, trust_env=False) as kept,
    ):
        assert kept.get("/health").status_code == served.http.get("/health").status_code == 200
        served.worker.held = True
        reply = pool.submit(served.grpc.complete, "a", max_tokens=3)
        wait_until(lambda: served.worker.running)
        draining = start(served.router.drain(30))
        wait_until(lambda: not served.router.ready)
        assert served.http.get("/health").status_code == 503
        late = pool.submit(kept.post, "/v1/completions", json={"prompt": "a"})
        wait_until(lambda: len(served.worker.running) == 2)
        with pytest.raises(httpx.ConnectError):
            served.http.get("/health")
        assert not draining.done()
        served.worker.held = False
        assert (late.result().status_code, late.result().headers["connection"]) == (200, "close")
        assert reply.result().finish_reason == "length"
        draining.result(30)


def test_closing_tells_an_open_stream_that_it_did_not_finish(folder):
    with Served(folder) as served:
        served.worker.step_s = 0.01
        chunks = served.openai.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": ""}], stream=True
        )
        next(chunks)
        run(served.router.close())
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)


@pytest.mark.parametrize("front", ["http", "grpc"])
def test_a_busy_port_is_named(folder, front):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f":{port}: Address already in use.*--{front}-port"):
            Served(folder, **{f"{front}_port": port})


def test_a_pinned_model_answers_to_its_plain_name_too():
    spec = spec_of("org/model", name="org/model@abc", revision="abc")
    service = Service(spec, Settings(), "")
    for name in ("org/model", "org/model@abc"):
        service.check_model(name)
    with pytest.raises(RequestError, match="'org/model' is"):
        service.check_model("org/model@def")
