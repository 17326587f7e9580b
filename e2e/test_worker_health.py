"""A worker is healthy only while it makes progress, and one job's fault is that job's alone."""

import threading

import pytest

from baton.client import CallError
from baton.engine import grammars
from baton.protocol.messages import Role, WorkerState
from e2e.cluster import wait_for
from e2e.in_process import InProcess
from tests.checkpoints import random_prompt

BOTH = (Role.PREFILL, Role.DECODE)
GREEDY = {"temperature": 0, "ignore_eos": True}


def test_a_stuck_step_loop_is_reported_and_its_request_moves(checkpoint, monkeypatch):
    prompt, unstuck = random_prompt(20), threading.Event()
    with InProcess(checkpoint(), BOTH, engine={"stall_s": 2}) as cluster:
        expected = cluster.client.complete(prompt, max_tokens=30, **GREEDY).token_ids
        stuck = cluster.workers[0]
        runner, steps = stuck._core._parts.runner, iter(range(5))
        forward = runner.forward
        monkeypatch.setattr(
            runner,
            "forward",
            lambda plan: (next(steps, None) is None and unstuck.wait(60), forward(plan)),
        )
        pieces = cluster.client.generate(prompt, max_tokens=30, **GREEDY)
        tokens = list(next(pieces).token_ids)
        cluster.add_worker(BOTH)
        tokens += [token for piece in pieces for token in piece.token_ids]
        assert tokens == expected
        assert stuck.load().state is WorkerState.STALLED
        unstuck.set()
        wait_for(lambda: stuck.load().state is WorkerState.READY, "the step loop waking")


def test_a_grammar_that_fails_on_the_worker_ends_only_its_request(checkpoint, monkeypatch):
    monkeypatch.setattr(grammars, "_LIMITS", grammars.LLParserLimits(max_lexer_states=8))
    with InProcess(checkpoint(), BOTH) as cluster:
        bystander = cluster.client.generate(random_prompt(20), max_tokens=300, **GREEDY)
        count = len(next(bystander).token_ids)
        with pytest.raises(CallError, match="the grammar cannot be used"):
            cluster.client.complete("x", max_tokens=99, structured_outputs={"regex": "[a-z]{50}"})
        assert count + sum(len(piece.token_ids) for piece in bystander) == 300


def test_a_grammar_that_fixes_a_huge_text_is_followed_a_token_at_a_time(checkpoint):
    with InProcess(checkpoint(), BOTH) as cluster:
        constraint = {"regex": "a{100000000}"}
        reply = cluster.client.complete("x", max_tokens=8, structured_outputs=constraint)
        assert (set(reply.text), reply.finish_reason) == ({"a"}, "length")
