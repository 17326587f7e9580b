import json
import re

import numpy as np
import pytest

from baton.cluster.bench.workload import parse_workload
from baton.protocol.errors import UserError

ROWS = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 70, "hash_ids": [0, 1, 2]},
    {"timestamp": 6500, "input_length": 1030, "output_length": 1, "hash_ids": [0, 1, 3]},
    {"timestamp": 9000, "input_length": 512, "output_length": 9, "hash_ids": [4]},
]
LINES = [json.dumps(row) for row in ROWS]


def traffic(text):
    return parse_workload(text.split()).traffic()


@pytest.fixture
def trace(tmp_path):
    def read(text, *options, encoding="utf-8"):
        (path := tmp_path / "a b=c.jsonl").write_bytes(text.encode(encoding))
        return parse_workload(["trace", f"path={path}", *options]).traffic()

    return read


def test_fixed_lengths_are_exact():
    sent = traffic("fixed prompt=1023 output=7 clients=3 requests=5")
    assert sent.clients == 3
    assert [(a.at_s, a.prompt_tokens, a.output_tokens) for a in sent.arrivals] == [(0, 1023, 7)] * 5


def test_poisson_arrivals_and_lognormal_lengths_follow_their_distributions():
    sent = traffic("poisson rate=200 seconds=20 prompt=lognormal:2048:1.0:64:16384")
    gaps = np.diff([it.at_s for it in sent.arrivals])
    assert (len(sent.arrivals), sent.rate) == (4000, 200)
    assert [gaps.mean(), gaps.std()] == pytest.approx([1 / 200] * 2, rel=0.06)
    lengths = [it.prompt_tokens for it in sent.arrivals]
    expected = [2048 / np.e, 2048, 2048 * np.e, 16384]
    assert np.percentile(lengths, [15.87, 50, 84.13, 100]) == pytest.approx(expected, rel=0.06)


def test_a_seed_fixes_the_requests_and_a_higher_rate_adds_to_them():
    def requests(options):
        arrivals = traffic(f"poisson output=lognormal:200:0.5:32:512 {options}").arrivals
        return {(it.at_s, it.output_tokens) for it in arrivals}

    assert requests("rate=2") < requests("rate=3")
    assert requests("rate=2").isdisjoint(requests("rate=2 seed=1"))


def test_prompts_share_just_the_prefixes_that_the_trace_says(trace):
    sent = trace("\n".join(LINES))
    first, second, third = (sent.prompt(it, 500) for it in sent.arrivals)
    assert list(map(len, (first, second, third))) == [1100, 1030, 512]
    assert first[:1024] == second[:1024]
    assert first[1024:1030] != second[1024:] and first[:8] != third[:8]
    assert sent.prompt(sent.arrivals[0], 500, b"salt")[:8] != first[:8]
    assert 100 <= min(first) <= max(first) < 500


def test_a_trace_can_be_cut_shrunk_and_hurried(trace):
    sent = trace("\n".join(LINES), "seconds=4", "shrink=32", "speed=3")
    rows = [(it.at_s, it.prompt_tokens, it.output_tokens) for it in sent.arrivals]
    assert rows == [(0, 35, 3), (0.5, 33, 1)]
    first, second = (sent.prompt(it, 500) for it in sent.arrivals)
    assert first[:32] == second[:32]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n",
        "\n" + "\n \t\n".join(LINES) + "\n\n",
        "\n".join(reversed(LINES)),
        "\n".join(LINES).replace("1100", "1100.0"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, text):
    assert trace(text) == trace("\n".join(LINES))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[1][:40], "truncated"),
        (LINES[1].replace("1030", "-1"), "input_length"),
        (LINES[1].replace("output_length", "output"), "output_length"),
        (LINES[1].replace("1030", "9000"), "18 hash_ids, not 3"),
        (LINES[1].replace("6500", '"nan"'), "timestamp"),
        ("café", "malformed"),
        ('{"deep": ' + "[" * 100_000, "recursion"),
    ],
    ids=range(7),
)
def test_a_broken_line_is_reported_by_its_number(trace, line, cause):
    with pytest.raises(UserError, match=f"line 3: .*{cause}"):
        trace("\r\n".join([LINES[0], "", line, LINES[2]]), encoding="cp1252")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mixed rate=2", "fixed, poisson or trace"),
        ("fixed rate=2", "clients="),
        ("fixed clients=2 clients=3", "at most once"),
        ("fixed clients=0", "clients=0"),
        ("fixed prompt=uniform:1:2", "lognormal:MEDIAN"),
        ("fixed prompt=lognormal:9:1:20:10", "MIN <= MEDIAN"),
        ("poisson", "rate=: Field required"),
        ("poisson rate=nan", "finite"),
        ("poisson rate=1e9", "at most 1,000,000"),
        ("trace path=/dev/null", "no requests"),
        ("trace path=missing.jsonl", "No such file"),
        ("trace path=any shrink=3", "must divide"),
    ],
)
def test_a_bad_workload_is_refused_with_its_cause(text, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        traffic(text)
