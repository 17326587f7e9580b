"""Measures what steps cost, by running them before any request has a row or a block."""

import random

import numpy as np

from baton.engine.compute.passes import GRAPH_TOKENS
from baton.engine.compute.runner import ModelRunner
from baton.engine.plan import RowSetup, RowWrite, Runner, Segment, StepCosts, StepPlan
from baton.protocol.job import SamplingParams

_LEAST_S = 1e-13  # a rate that noise has hidden must still be positive


def measure_costs(runner: Runner, local: ModelRunner) -> StepCosts:
    """`local` is `runner`, or its first rank."""
    capacity, on_gpu = local.capacity, local.model.device.type == "cuda"
    rows = min(capacity.rows, 32 if on_gpu else 8)
    context = min(capacity.context_len, 4096 if on_gpu else 512)
    _fill_rows(runner, local, rows, context)

    def seconds(segments: list[Segment], repeats: int = 2) -> float:
        steps = []
        for _ in range(repeats):  # launched together, so that the later ones never wait for Python
            runner.forward(StepPlan(segments=segments))
            steps.append(runner.sample({}))
        return min(step.result().device_s for step in steps)

    def spread(tokens: int) -> list[Segment]:
        share, extra = divmod(tokens, rows)
        counts = [share + (row < extra) for row in range(rows)]
        return [Segment(row, 0, count, 1) for row, count in enumerate(counts) if count]

    sizes = local.layers.sizes
    most = min(sizes[-1], rows * context, GRAPH_TOKENS if on_gpu else 64)
    probes = [size for size in (sizes if on_gpu else (1, 8, 64)) if size < most] + [most]
    times = [seconds(spread(size), 2 if size <= 640 else 1) for size in probes]
    times = np.minimum.accumulate(times[::-1])[::-1].tolist()  # noise only ever adds time
    listed = sizes if local.layers.padded else sorted({*probes, sizes[-1]})
    by_tokens = [
        (size, float(np.interp(size, probes, times)) * max(1, size / most)) for size in listed
    ]

    far = seconds([Segment(row, context - 1, 1, 1) for row in range(rows)])
    context_token_s = (far - seconds(spread(rows))) / (rows * context)
    chunk = max(1, min(capacity.tokens, context // (16, 8)[on_gpu]))
    late, early = (seconds([Segment(0, start, chunk, 1)]) for start in (context - chunk, 0))
    pair_s = (late - early) / (chunk * max(1, context - chunk))
    return StepCosts(
        tuple(by_tokens),
        local.layers.padded,
        max(context_token_s, _LEAST_S),
        max(pair_s, _LEAST_S),
    )


def _fill_rows(runner: Runner, local: ModelRunner, rows: int, context: int) -> None:
    """Varied tokens reach varied experts, and separate blocks keep KV out of the caches."""
    tokens = random.Random(0).choices(range(local.model.vocab_size), k=context + rows * 64)
    blocks = -(-context // local.capacity.block_size)
    plan = StepPlan(segments=[Segment(0, 0, 1, 0)])
    for row in range(rows):
        plan.setups.append(RowSetup(row, context, SamplingParams(max_tokens=1)))
        plan.token_writes.append(RowWrite(row, 0, tokens[row * 64 :][:context]))
        table = [(row * blocks + index) % len(local.cache) for index in range(blocks)]
        plan.block_writes.append(RowWrite(row, 0, table))
    runner.forward(plan)
    runner.sample({}).result()
