"""`clusterctl bench` against a small OpenAI server that is not Baton."""

import asyncio
import json
import threading

import pytest
from aiohttp import web
from typer.testing import CliRunner

from baton.cluster.bench.driver import search
from baton.cluster.cli import app
from baton.protocol.errors import UserError

WARM_UP = 4


class Server:
    def __init__(self):
        self.bodies, self.keys = [], set()
        self.together, self.open, self.most_open = 1, 0, 0
        self.fault = lambda body: None
        self.runner = web.AppRunner(application := web.Application())
        application.router.add_get("/v1/models", self.models)
        application.router.add_post("/v1/completions", self.completions)

    async def start(self):
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def models(self, request):
        return web.json_response({"data": [{"id": "other"}]})

    async def completions(self, request):
        self.bodies.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        if isinstance(fault := self.fault(body), int):
            return web.Response(status=fault, text="no", headers={"Location": "/v1/models"})
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        while WARM_UP < len(self.bodies) < WARM_UP + self.together:
            await asyncio.sleep(0.001)
        self.open -= 1
        tokens = body["max_tokens"] - (fault == "short")
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": tokens}
        last = {"error": {"message": "oops"}} if fault == "error" else {"usage": usage}
        events = [{"choices": [{"text": text}]} for text in ["", *"x" * tokens]] + [last]
        data = "".join(f": ping\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events).encode()
        await (reply := web.StreamResponse()).prepare(request)
        for start in range(0, len(data), 100):  # lines arrive in pieces
            await reply.write(data[start : start + 100])
            await asyncio.sleep(0)
            if fault == "cut":
                request.transport.abort()
                break
        return reply

    def bench(self, text):
        arguments = ["bench", "--url", f"{self.url}/v1/", "--gap", "60", "--first-token", "60"]
        return CliRunner().invoke(app, arguments + text.split(), catch_exceptions=False)


@pytest.fixture
def server():
    loop, server = asyncio.new_event_loop(), Server()
    loop.run_until_complete(server.start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(server.runner.cleanup())
    loop.close()


def test_a_closed_loop_keeps_its_clients_busy_with_fresh_prompts(server):
    server.together = 6
    workload = "fixed prompt=50 output=20 clients=6 requests=12 --json"
    summary = json.loads(server.bench(workload).stdout)
    assert (summary["requests"], summary["good_share"], server.most_open) == (12, 1, 6)
    server.bench(workload)
    assert len({tuple(body["prompt"][:8]) for body in server.bodies}) == 2 * (WARM_UP + 12)
    assert {body["model"] for body in server.bodies} == {"other"}


def test_an_open_loop_sends_on_though_nothing_is_answered(server):
    server.together = 150
    result = server.bench("poisson rate=1500 seconds=0.1 prompt=8 output=2 --timeout 30")
    assert (result.exit_code, server.most_open) == (0, 150)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (429, "HTTP 429"),
        (307, "HTTP 307"),
        ("short", "ignore_eos"),
        ("error", "oops"),
        ("cut", "/v1"),
    ],
)
def test_a_failed_request_is_counted_and_fails_the_command(server, fault, message):
    server.fault = lambda body: fault if len(server.bodies) == WARM_UP + 1 else None
    result = server.bench("fixed prompt=8 output=20 --json")
    summary = json.loads(result.stdout)
    ((error, count),) = summary["errors"].items()
    assert message in error
    assert (count, summary["good_share"], result.exit_code) == (1, 0.75, 1)


def test_a_key_goes_to_a_url_only_when_named(server, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "secret")
    server.fault = lambda body: None if "Bearer secret" in server.keys else 401
    with pytest.raises(UserError, match="--key-env"):
        server.bench("fixed output=2")
    assert server.keys == {None}
    assert server.bench("fixed output=2 --key-env BATON_API_KEY").exit_code == 0


def test_a_search_reports_and_plots_the_highest_rate_that_met_the_targets(server, tmp_path):
    server.fault = lambda body: 503 if len(server.bodies) > WARM_UP + 2 + 4 else None
    plot = tmp_path / "search.svg"
    result = server.bench(f"poisson rate=100 seconds=0.02 output=2 --search --json --plot {plot}")
    found = json.loads(result.stdout)
    assert found["best_rate"] == 200
    assert [run["rate"] for run in found["runs"] if run["met"]] == [100, 200]
    assert "First token, 200 req/s" in plot.read_text()


@pytest.mark.parametrize("limit", [0.07, 0.9, 1, 3.3, 500])
def test_the_search_ends_within_five_percent_of_the_limit(limit):
    tried = []

    async def meets(factor):
        tried.append(factor)
        return factor <= limit

    asyncio.run(search(meets))
    assert limit / 1.05 <= max(factor for factor in tried if factor <= limit)
    assert len(tried) <= 14


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fixed --search", "varies a rate"),
        ("fixed --plot out.txt", ".png"),
        ("fixed --plot /no/such/out.png", "no folder"),
        ("fixed --key-env NOT_SET_ANYWHERE", "is set"),
    ],
)
def test_bad_options_are_refused_before_any_request(server, text, cause):
    with pytest.raises(UserError, match=cause):
        server.bench(text)
    assert not server.bodies
