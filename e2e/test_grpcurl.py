"""`grpcurl` against a real cluster, knowing the API by reflection alone."""

import json
import re
import shutil
import subprocess

import pytest

from tests.cluster.redis_server import require


@pytest.fixture
def grpcurl(tiny_cluster):
    require(shutil.which("grpcurl"), "needs grpcurl: micromamba install -c conda-forge grpcurl")

    def call(target, request=None):
        data = [] if request is None else ["-d", json.dumps(request)]
        command = ["grpcurl", "-plaintext", *data, tiny_cluster.address, target]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return call


def snake(name):
    return re.sub("([A-Z])", r"_\1", name).lower()


def messages(done):
    assert done.returncode == 0, done.stderr
    text = done.stdout.replace("\n}\n{", "\n},\n{")
    # Versions of grpcurl differ in whether they write names in camel case.
    return json.loads(f"[{text}]", object_pairs_hook=lambda pairs: {snake(k): v for k, v in pairs})


def test_services_are_listed_and_healthy(grpcurl):
    assert {"baton.v1.Inference", "baton.v1.Admin"} <= {*grpcurl("list").stdout.split()}
    assert messages(grpcurl("grpc.health.v1.Health/Check")) == [{"status": "SERVING"}]


def test_generate_streams_what_http_returns(grpcurl, tiny_cluster):
    fields = {"max_tokens": 30, "temperature": 0.8, "seed": 3, "ignore_eos": True, "logprobs": 1}
    pieces = messages(grpcurl("baton.v1.Inference/Generate", {"prompt": "Hello"} | fields))
    [expected] = tiny_cluster.complete("Hello", **fields)["choices"]
    assert "".join(piece.get("text", "") for piece in pieces) == expected["text"]
    logprobs = [entry["logprob"] for piece in pieces for entry in piece["logprobs"]]
    assert logprobs == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)
    assert (pieces[-1]["finish_reason"], pieces[-1]["usage"]["completion_tokens"]) == ("length", 30)


def test_chat_can_be_held_to_a_choice(grpcurl):
    request = {
        "messages": [{"role": "user", "content": "Hello"}],
        "structured_outputs": {"choice": ["yes", "no"]},
    }
    pieces = messages(grpcurl("baton.v1.Inference/Generate", request))
    assert "".join(piece.get("text", "") for piece in pieces) in ("yes", "no")


def test_tokenize_and_detokenize(grpcurl):
    [found] = messages(grpcurl("baton.v1.Inference/Tokenize", {"prompt": "naïve café"}))
    back = grpcurl("baton.v1.Inference/Detokenize", {"tokens": found["tokens"]})
    assert messages(back) == [{"prompt": "naïve café"}]


def test_a_bad_request_gets_its_status(grpcurl):
    done = grpcurl("baton.v1.Inference/Generate", {"prompt_token_ids": [600]})
    assert "InvalidArgument" in done.stderr and "token id 600" in done.stderr
