"""Every combination of features gives the same reply however the cluster came by it.

The reference is one worker doing one request at a time, with no cache hit and no speculation.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from random import Random
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from baton.decode_worker.ngram_drafter import NgramDrafter
from baton.decode_worker.scheduler import DecodeScheduler
from baton.decode_worker.speculation import Speculation
from baton.engine.commit import Committer
from baton.engine.roster import Roster
from baton.protocol.messages import Role
from e2e.cluster import wait_for
from e2e.in_process import InProcess
from tests.checkpoints import random_prompt, save_checkpoint, tiny_tokenizer

PREFILL, DECODE = (Role.PREFILL,), (Role.DECODE,)
FEATURES = {
    "seeded": {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": 7},
    "grammar": {"structured_outputs": {"regex": "[a-z ]{20,40}[.]"}},
    "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    "logprobs": {"logprobs": 3},
    "n": {"n": 2},
}
FORBIDDEN = tiny_tokenizer().encode("?")[0]  # by that grammar
SPLIT = {
    "routing": {"disaggregate": "always"},
    "kv": {"block_size": 4, "blocks": 64},
    "scheduler": {"step_tokens": 16},
}


@pytest.fixture(scope="module")
def reference(checkpoint):
    """The cases with their replies, and what each job would write if no stop string ended it."""
    cases, futures, end = [], {}, Roster.end

    def remember(self, seq, ending=None):
        futures[job_key(seq)] = max(seq.tokens, futures.get(job_key(seq), []), key=len)
        end(self, seq, ending)

    with patch.object(Roster, "end", remember), InProcess(checkpoint(), PREFILL + DECODE) as alone:
        for index, chosen in enumerate(product([False, True], repeat=len(FEATURES))):
            fields = {"prompt": random_prompt(5 + index, index), "max_tokens": 24, "temperature": 0}
            for on, feature in zip(chosen, FEATURES.values(), strict=True):
                fields |= feature if on else {}
            reply = ask(alone, fields | {"cache_salt": "whole"})
            stopping = fields | {"stop": [middle_of(reply["choices"][0])]}
            cases += [(fields, reply), (stopping, ask(alone, stopping | {"cache_salt": "stop"}))]
            assert cases[-1][1]["choices"][0]["finish_reason"] == "stop"
    return cases, futures


def job_key(seq):
    return tuple(seq.tokens[: seq.job.prompt_len]), replace(seq.job.params, seed=sampling_seed(seq))


def sampling_seed(seq):
    return seq.job.params.seed if seq.job.params.temperature else 0


def middle_of(choice):
    return choice["text"][len(choice["text"]) // 2 :][:3]


def ask(cluster, fields):
    choices, fields = {}, dict(fields)
    for piece in cluster.client.generate(fields.pop("prompt"), **fields):
        if piece.text or piece.token_ids or piece.finish_reason:
            empty = {"text": "", "tokens": [], "top": [], "logprobs": []}
            choice = choices.setdefault(piece.index, empty)
            choice["text"] += piece.text
            choice["tokens"] += piece.token_ids
            choice["finish_reason"] = piece.finish_reason
            for entry in piece.logprobs:
                choice["top"] += [top.token_id for top in entry.top]
                choice["logprobs"] += [entry.logprob, *(top.logprob for top in entry.top)]
    return {"choices": choices, "usage": (piece.usage.prompt_tokens, piece.usage.completion_tokens)}


def check_all(cluster, cases, meanwhile=lambda: None):
    with ThreadPoolExecutor(24) as threads:
        replies = threads.map(lambda case: ask(cluster, case[0]), cases)
        meanwhile()
        for (fields, expected), reply in zip(cases, replies, strict=True):
            for choice in reply["choices"].values():
                choice["logprobs"] = pytest.approx(choice["logprobs"], abs=1e-3)
            assert expected == reply, fields


def always_speculate(monkeypatch):
    monkeypatch.setattr(Speculation, "observe", lambda self, *_: setattr(self, "_plain_s", 1.0))


def decode_once_crowded(monkeypatch):
    """Streams wait until they fill most of the pool. Otherwise fast ones might never run short."""
    schedule = DecodeScheduler.schedule

    def held(self, step):
        if self._memory.pool.available < len(self) + 8:  # admission leaves each a spare block
            monkeypatch.setattr(DecodeScheduler, "schedule", schedule)
            schedule(self, step)

    monkeypatch.setattr(DecodeScheduler, "schedule", held)


@pytest.mark.parametrize(("method", "overlap"), [("off", False), ("off", True), ("draft", True)])
def test_hand_off_preemption_prefix_hits_and_failover_change_nothing(
    method, overlap, reference, checkpoint, tmp_path, monkeypatch
):
    always_speculate(monkeypatch)
    decode_once_crowded(monkeypatch)
    speculation = {"method": method}
    if method == "draft":  # the same weights under other RoPE settings: often right, often not
        draft = save_checkpoint(
            tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 5e4}
        )
        speculation["draft_model"] = str(draft)
    settings = SPLIT | {"speculation": speculation, "engine": {"overlap": overlap}}
    with InProcess(checkpoint(), PREFILL, DECODE, **settings) as cluster:
        check_all(cluster, reference[0])
        assert cluster.total("preemptions") > 0
        assert cluster.total("transfer_bytes") > 0
        assert cluster.workers[0]._core.tally.prefix_hit_tokens["device"] > 0
        if method != "off":
            assert 0 < cluster.total("accepted_tokens") < cluster.total("drafted_tokens")

        def lose_the_decode_worker():
            start = cluster.total("generated_tokens")
            wait_for(
                lambda: cluster.total("generated_tokens") > start + 100, "tokens", poll_s=0.002
            )
            cluster.lose(cluster.workers[1])

        check_all(cluster, reference[0], lose_the_decode_worker)
        assert re.search(r'failovers_total{cause="lost"} [1-9]', cluster.http.get("/metrics").text)


def test_drafts_that_the_grammar_forbids_or_that_run_past_a_stop_string_change_nothing(
    reference, checkpoint, monkeypatch
):
    cases, futures = reference
    random, accept, verified = Random(0), Committer._accept, []

    def guess(self, wanted):
        guesses = {}
        for seq, count in wanted.items():
            guesses[seq] = futures.get(job_key(seq), [])[len(seq.tokens) :][:count]
            if random.random() < 0.3:
                wrong_from = random.randrange(count)
                guesses[seq][wrong_from:] = [FORBIDDEN] * (count - wrong_from)
        return guesses

    def watch(self, seq, draft, sampled):
        kept = accept(self, seq, draft, sampled)
        verified.append((seq, len(seq.tokens) - seq.job.prompt_len, draft, kept))
        return kept

    always_speculate(monkeypatch)
    monkeypatch.setattr(NgramDrafter, "guess", guess)
    monkeypatch.setattr(Committer, "_accept", watch)
    with InProcess(
        checkpoint(), PREFILL, DECODE, speculation={"method": "ngram"}, **SPLIT
    ) as cluster:
        check_all(cluster, [(f | {"cache_salt": str(i)}, r) for i, (f, r) in enumerate(cases)])
        assert any(
            seq.job.params.grammar and seq.job.params.presence_penalty and set(draft) == {FORBIDDEN}
            for seq, _, draft, _ in verified
        )
        stopped_within_a_draft = 0
        for fields, reply in cases:
            if "stop" in fields and "n" not in fields:
                verified.clear()
                check_all(cluster, [(fields, reply)])
                last = len(reply["choices"][0]["tokens"]) - 1
                stopped_within_a_draft += any(
                    first <= last < first + kept - 1
                    and seq.tokens[: seq.job.prompt_len] == fields["prompt"]
                    for seq, first, _, kept in list(verified)
                )
        assert stopped_within_a_draft > 0


def test_over_http_the_joined_chunks_are_the_unstreamed_reply(reference, checkpoint):
    def compare(case):
        fields, expected = case
        whole = cluster.http.post("/v1/completions", json=fields).raise_for_status().json()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        lines = cluster.http.post("/v1/completions", json=fields | options).text.split("\n\n")
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        for usage in (whole["usage"], chunks[-1]["usage"]):
            assert (usage["prompt_tokens"], usage["completion_tokens"]) == expected["usage"]
        for choice in whole["choices"]:
            pieces = [
                c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]
            ]
            wanted = expected["choices"][choice["index"]]
            assert "".join(piece["text"] for piece in pieces) == choice["text"] == wanted["text"]
            assert pieces[-1]["finish_reason"] == choice["finish_reason"] == wanted["finish_reason"]
            if "logprobs" in fields:
                joined = [
                    p for c in pieces if c["logprobs"] for p in c["logprobs"]["token_logprobs"]
                ]
                assert joined == pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-3)

    with (
        InProcess(
            checkpoint(), PREFILL, DECODE, speculation={"method": "ngram"}, **SPLIT
        ) as cluster,
        ThreadPoolExecutor(16) as threads,
    ):
        list(threads.map(compare, reference[0]))


def test_prompt_logprobs_do_not_depend_on_chunks_or_the_cache(checkpoint):
    prompt, scores = random_prompt(45), []
    for roles, settings in (([PREFILL + DECODE], {}), ([PREFILL, DECODE], SPLIT)):
        with InProcess(checkpoint(), *roles, **settings) as cluster:
            for _ in range(2):
                reply = cluster.client.complete(prompt, max_tokens=3, prompt_logprobs=1)
                assert [entry.token_id for entry in reply.prompt_logprobs] == prompt[1:]
                scores.append([entry.logprob for entry in reply.prompt_logprobs])
    assert scores[1:] == [pytest.approx(scores[0], abs=1e-3)] * 3


def test_choices_share_one_prefill_also_when_the_prompt_is_scored(checkpoint):
    with InProcess(checkpoint(), PREFILL + DECODE) as cluster:
        fields = {
            "prompt": random_prompt(161),
            "n": 4,
            "max_tokens": 2,
            "echo": True,
            "logprobs": 0,
        }
        choices = cluster.http.post("/v1/completions", json=fields).json()["choices"]
        assert all(len(choice["logprobs"]["token_logprobs"]) > 161 for choice in choices)
        assert cluster.total("prefill_tokens") == 161 + 3
