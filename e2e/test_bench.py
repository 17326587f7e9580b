"""`bench`, `profile` and `plan` against a real cluster."""

import json

import pytest

from e2e.cluster import clusterctl

TRACE = [(0, 1100, 64, [1, 2, 3]), (1500, 1600, 96, [1, 2, 4, 5])]


@pytest.fixture
def trace(tmp_path):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    lines = (json.dumps(dict(zip(names, row, strict=True))) for row in TRACE)
    (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    return ["trace", f"path={path}", "shrink=8", "speed=3", "--json"]


def printed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("front", ["grpc", "http"])
def test_bench_replays_a_trace_with_its_shared_prefixes(tiny_cluster, trace, front):
    url = ["--url", tiny_cluster.url] if front == "http" else []
    summary = printed(tiny_cluster.ctl("bench", *trace, "--vocab-size", 500, *url))
    assert summary["output_tokens_per_s"] * summary["seconds"] == pytest.approx(8 + 12)
    assert summary["cached_share"] == 128 / (138 + 200)


def test_a_profile_of_the_cluster_is_enough_to_plan_offline(tiny_cluster, trace, tmp_path):
    profile = printed(tiny_cluster.ctl("profile"))
    assert profile["hardware"]["blocks"] == tiny_cluster.workers()[0]["kv_blocks"]["total"]
    (path := tmp_path / "profile.json").write_text(json.dumps(profile))
    found = printed(clusterctl("plan", *trace, "--profile", path, "--first-token", 60, "--gap", 9))
    assert found["recommended"] == {"prefill": 0, "decode": 1}
    assert found["trials"][0]["cached_share"] == 128 / (138 + 200)


def test_bench_stops_at_once_if_the_model_has_no_such_tokens(tiny_cluster):
    result = tiny_cluster.ctl("bench", "fixed")
    assert (result.returncode, result.stdout) == (1, "")
    assert "--vocab-size" in result.stderr and "Traceback" not in result.stderr
