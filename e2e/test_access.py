"""A small cluster as it would face other people: keys, TLS and more requests than it can take."""

import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from baton.client import CallError, Client
from e2e.cluster import TINY, Cluster, clusterctl, wait_for
from tests.cluster.redis_server import require

KEY, OTHER_KEY, ADMIN_KEY = "sk-first-3f9a", "sk-second-77c1", "sk-admin-d04e"
PRIVATE = "my private words"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    require(shutil.which("openssl"), "needs openssl: apt-get install openssl")
    folder = tmp_path_factory.mktemp("access")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 1 "
        "-subj /CN=baton -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    (folder / "keys").write_text(OTHER_KEY)
    return folder


@pytest.fixture(scope="module")
def cluster(checkpoint, files):
    settings = TINY | {
        "access.api_keys_file": files / "keys",
        "access.tls_cert_file": files / "cert.pem",
        "access.tls_key_file": files / "key.pem",
        "admission.max_waiting": 4,
        "scheduler.max_sequences": 2,
        "scheduler.max_queued": 2,
        "logs.level": "debug",
    }
    env = {"BATON_API_KEY": KEY, "BATON_ADMIN_KEY": ADMIN_KEY}
    with Cluster(checkpoint(), settings, env=env) as cluster:
        yield cluster


def post(cluster, key, prompt="Hello", **fields):
    body = {"prompt": prompt, "ignore_eos": True} | fields
    return cluster.http.post(
        "/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"}
    )


def test_both_fronts_need_tls_and_a_key(cluster):
    assert [post(cluster, key).status_code for key in (KEY, ADMIN_KEY, "x")] == [200, 401, 401]
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{cluster.http_port}/health", trust_env=False)
    with Client(cluster.address, api_key=OTHER_KEY, tls=cluster.ca_file) as client:
        assert client.complete("Hello", max_tokens=1).token_ids
    for key, tls, code in [
        ("x", cluster.ca_file, grpc.StatusCode.UNAUTHENTICATED),
        (KEY, False, grpc.StatusCode.UNAVAILABLE),
    ]:
        with (
            Client(cluster.address, api_key=key, tls=tls) as client,
            pytest.raises(CallError) as error,
        ):
            client.complete("Hello")
        assert error.value.code is code


def test_an_api_key_does_not_open_admin(cluster):
    where = ["--address", cluster.address, "--ca-file", cluster.ca_file]
    refused = clusterctl("status", *where, env={"BATON_ADMIN_KEY": KEY})
    assert refused.returncode and "admin key" in refused.stderr


def test_two_keys_never_share_a_cached_prefix(cluster):
    usages = [post(cluster, key, [77] * 50).json()["usage"] for key in (KEY, KEY, OTHER_KEY)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 48, 0]


def test_at_ten_times_capacity_the_admitted_finish_and_another_key_gets_in(cluster):
    enough = threading.Event()

    def flood():
        replies = []
        while not enough.wait(0.05 * len(replies[-1:])):
            replies.append(post(cluster, KEY, max_tokens=40))
        return replies

    refusals = {"outcome": "rate_limit_exceeded"}
    with ThreadPoolExecutor(80) as pool:  # 4 jobs on the workers, and 4 waiting
        floods = [pool.submit(flood) for _ in range(80)]
        try:
            wait_for(lambda: cluster.metric("baton_requests_total", **refusals) > 80, "refusals")
            assert [post(cluster, OTHER_KEY).status_code for _ in range(3)] == [200] * 3
        finally:
            enough.set()
    replies = [reply for future in floods for reply in future.result()]
    assert {reply.status_code for reply in replies} == {200, 429}
    for reply in replies:
        if reply.status_code == 200:
            assert reply.json()["usage"]["completion_tokens"] == 40
        else:
            assert int(reply.headers["retry-after"]) >= 1


def test_logs_hold_request_ids_but_no_prompt_or_key(cluster):
    post(cluster, "sk-wrong-5b2b", PRIVATE)
    post(cluster, KEY, PRIVATE, structured_outputs={"regex": f"({PRIVATE}"})
    post(cluster, KEY, PRIVATE, structured_outputs={"grammar": f'start: "{PRIVATE}" <|none|>'})
    request_id = post(cluster, KEY, PRIVATE).headers["x-request-id"]
    wait_for(lambda: request_id in cluster.log(), "the request's log line")
    shown = cluster.log() + cluster.http.get("/metrics").text
    assert [s for s in (PRIVATE, KEY, OTHER_KEY, ADMIN_KEY, "sk-wrong") if s in shown] == []
