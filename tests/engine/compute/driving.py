"""Drives a runner as a scheduler would: chunks, mixed batches and scattered blocks."""

import random
from dataclasses import dataclass, field

from baton.engine.compute.load import load_compute
from baton.engine.models.resolve import resolve_model
from baton.engine.plan import RowSetup, RowWrite, Segment, StepPlan
from baton.protocol.job import SamplingParams
from baton.protocol.settings.worker import WorkerSettings


def load(model, *, random_weights=False, ranks=1, **sections):
    sections["engine"] = {"device": "cpu"} | sections.get("engine", {})
    spec = resolve_model(str(model), random_weights=random_weights)
    settings = WorkerSettings.model_validate(sections)
    return load_compute(spec, settings, gpu_share=1.0, progress=lambda text: None, ranks=ranks)


def poison(compute):
    """Put NaN in every slot that no token has yet written."""
    for _, kv in compute.shards:
        kv.fill_(0xFF)


@dataclass
class Output:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    scores: list = field(default_factory=list)


def place(compute, prompts, params, seed=0):
    """A plan that puts each prompt in a random row and in random blocks, and those rows."""
    shuffler = random.Random(seed)
    rows = shuffler.sample(range(compute.rows), len(prompts))
    free = shuffler.sample(range(compute.blocks), compute.blocks)
    plan = StepPlan()
    for row, prompt, each in zip(rows, prompts, params, strict=True):
        blocks = -(-(len(prompt) + each.max_tokens) // compute.block_size)
        plan.setups.append(RowSetup(row, len(prompt), each))
        plan.token_writes.append(RowWrite(row, 0, prompt))
        plan.block_writes.append(RowWrite(row, 0, [free.pop() for _ in range(blocks)]))
    return plan, rows


def generate(compute, prompts, params, *, chunk=64, runner=None, seed=0):
    """Each step decodes what it can and prefills `chunk` tokens. Results are read a step late."""
    runner = runner or compute.runner
    params = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    plan, rows = place(compute, prompts, params, seed)
    outputs, computed, unread = [Output() for _ in prompts], [0] * len(prompts), []

    def read():
        pending, owners, samplers = unread.pop(0)
        result = pending.result()
        for index, scores in result.scores.items():
            owners[index].scores += scores
        for index, (output, token) in enumerate(zip(samplers, result.tokens, strict=True)):
            output.tokens.append(token)
            if index in result.logprobs:
                output.logprobs.append(result.logprobs[index])

    while True:
        budget, owners, samplers = chunk, [], []
        for index, prompt in enumerate(prompts):
            start, left = computed[index], len(prompt) - computed[index]
            count = min(left, budget) if left > 0 else int(1 - left < params[index].max_tokens)
            if not count:
                continue
            if left > 0:
                budget -= count
                if params[index].prompt_logprobs is not None:
                    plan.scored[len(owners)] = min(count, left - 1)
            plan.segments.append(Segment(rows[index], start, count, int(count >= left)))
            owners.append(outputs[index])
            samplers += [outputs[index]] * (count >= left)
            computed[index] += count
        if not owners:
            read()
            return outputs
        runner.forward(plan)
        unread.append((runner.sample({}), owners, samplers))
        if len(unread) == 2:
            read()
        plan = StepPlan()
