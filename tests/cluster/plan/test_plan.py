"""`clusterctl plan` on made-up hardware: a step takes 10 ms, and a prompt 1 ms a token."""

import json

import pytest
from hypothesis import given
from hypothesis.strategies import integers
from typer.testing import CliRunner

from baton.cluster.cli import app
from baton.cluster.plan.sizing import fewest
from baton.protocol.errors import UserError

COSTS = {
    "by_tokens": [[10, 0.01], [512, 0.512]],
    "padded": False,
    "context_token_s": 0,
    "pair_s": 0,
}
HARDWARE = {
    "costs": COSTS,
    "blocks": 256,
    "block_size": 16,
    "block_bytes": 16_000,
    "rows": 32,
    "step_tokens": 512,
    "context_len": 2048,
}
PROFILE = {
    "version": 1,
    "model": "made-up",
    "device": "abacus",
    "link_bytes_per_s": 1e10,
    "hardware": HARDWARE,
}


@pytest.fixture
def plan(tmp_path):
    def run(text, **changes):
        saved = "\ufeff" + json.dumps(PROFILE | changes, indent=1).replace("\n", "\r\n")
        (path := tmp_path / "profile.json").write_text(saved)
        arguments = ["plan", "--profile", str(path), *text.split()]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in text else result

    return run


@pytest.fixture
def trace(tmp_path):
    def write(rows):
        names = ("timestamp", "input_length", "output_length", "hash_ids")
        lines = (json.dumps(dict(zip(names, row, strict=True))) for row in rows)
        (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
        return f"trace path={path}"

    return write


def test_a_lone_client_sees_the_profiles_own_times(plan):
    (trial,) = plan("fixed prompt=400 output=21 --decode 1 --json")["trials"]
    assert trial["first_token_ms"]["max"] == pytest.approx(400, abs=2)
    assert trial["gap_ms"]["p50"] == pytest.approx(10)
    assert trial["seconds"] == pytest.approx(4 * (0.4 + 0.2), rel=0.01)


def test_it_recommends_the_fewest_workers_and_fewer_do_fail(plan, tmp_path):
    workload = "poisson rate=6 seconds=10 prompt=400 output=40 --first-token 1 --gap 0.04 --json"
    found = plan(f"{workload} --plot {tmp_path}/plan.svg")
    met = [trial for trial in found["trials"] if trial["met"]]
    assert {trial["prefill"] > 0 for trial in met} == {False, True}
    workers = sum(found["recommended"].values())
    assert 6 * 0.4 < workers == min(trial["prefill"] + trial["decode"] for trial in met)
    for prefill in range(workers - 1):
        pools = f"--prefill {prefill} --decode {workers - 1 - prefill}"
        assert not plan(f"{workload} {pools}")["trials"][0]["met"]
    assert "shared roles" in (tmp_path / "plan.svg").read_text()


def test_it_says_when_the_most_workers_are_too_few(plan):
    result = plan("poisson rate=20 seconds=2 prompt=400 output=5 --max-workers 2")
    assert result.exit_code == 1
    assert "No pools of up to 2 workers" in result.stdout


def test_a_long_trace_is_sized_for_its_peak_with_the_caches_warm(plan, trace):
    calm = [(second * 1000, 1024, 2, [second, -second]) for second in range(10, 200, 10)]
    # Each prompt of the peak repeats one from long before it.
    peak = [(200_000 + i, 1536, 2, [100 + 10 * i, -100 - 10 * i, 1000 + i]) for i in range(3)]
    options = "--window 5 --decode 1 --set kv.blocks=2000 --json"
    found = plan(f"{trace(calm + peak)} {options}")
    assert (found["trials"][0]["requests"], found["trials"][0]["cached_share"]) == (3, 2 / 3)
    assert "190 to 195 s" in found["notes"][0]  # from the first request


def test_peaks_of_prefill_and_of_decode_must_both_be_met(plan, trace):
    prompts = [(0, 512, 1, [i]) for i in range(2)]
    answers = [(100_000, 1, 100, [10 + i]) for i in range(30)]
    found = plan(f"{trace(prompts + answers)} --window 5 --gap 0.02 --json", link_bytes_per_s=None)
    assert found["recommended"] == {"prefill": 0, "decode": 2}  # 30 streams make a step of 30 ms
    assert "no link_bytes_per_s" in found["notes"][-1]


def test_a_host_tier_can_be_tried_without_having_one(plan, trace):
    workload = trace([(i * 1000, 512, 1, [i % 12]) for i in range(24)])

    def cached(option):
        return plan(f"{workload} --decode 1 --json {option}")["trials"][0]["cached_share"]

    assert cached("") == 0
    assert cached("--set kv.host_bytes=8000000") == pytest.approx(0.5, abs=0.02)


def test_requests_that_no_worker_holds_are_left_out_and_counted(plan, trace):
    found = plan(f"{trace([(0, 2048, 1, [1, 2, 3, 4]), (1, 9, 1, [5])])} --json")
    assert found["trials"][0]["requests"] == 1
    assert "1 of 2 requests are left out" in found["notes"][0]


@pytest.mark.parametrize(
    ("text", "changes", "cause"),
    [
        ("fixed prompt=1000 --first-token 0.5", {}, "only 0.0% would meet --first-token"),
        ("fixed --set targets.gap_s=0.009", {}, "and 0.0% --gap"),
        ("fixed prompt=5000", {}, "2,048 tokens"),
        ("fixed --prefill 1", {}, "needs --decode"),
        ("fixed --prefill 1 --decode 1", {"link_bytes_per_s": None}, "two workers"),
        ("fixed", {"version": 2, "hardware": None}, "version is 2"),
        ("fixed", {"hardware": HARDWARE | {"rows": 0}}, "rows must be above 0"),
        ("fixed", {"hardware": HARDWARE | {"costs": COSTS | {"by_tokens": []}}}, "by_tokens"),
        ("fixed", {"hardware": HARDWARE | {"costs": COSTS | {"pair_s": -1}}}, "pair_s must be at"),
        ("fixed", {"hardware": HARDWARE | {"host_blocks": -1}}, "host_blocks must be at least 0"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_reason(plan, text, changes, cause):
    with pytest.raises(UserError, match=cause):
        plan(text, **changes)


@given(needed=integers(1, 80), guess=integers(0, 80), most=integers(1, 64))
def test_fewest_finds_the_boundary_from_any_guess(needed, guess, most):
    tried = []
    found = fewest(lambda count: tried.append(count) or count >= needed, guess, most)
    assert found == (needed if needed <= most else None)
    assert len(tried) == len(set(tried)) <= 2 + 2 * abs(needed - guess).bit_length()
    assert set(tried) <= set(range(1, most + 1))
