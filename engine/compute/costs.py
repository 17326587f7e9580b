"""Measures what steps cost, by running them before any request has a row or a block."""

import random

import numpy as np

from baton.engine.compute.passes import GRAPH_TOKENS
from baton.engine.compute.runner import ModelRunner
from baton.engine.plan import RowSetup, RowWrite, Runner, Segment, StepCosts, StepPlan
from baton.kernels.gpu.attention import SMALL_TOKENS
from baton.protocol.job import SamplingParams

_LEAST_S = 1e-13  # a rate that noise has hidden must still be positive


def measure_costs(runner: Runner, local: ModelRunner) -> StepCosts:
    """`local` is `runner`, or its first rank."""
    capacity, on_gpu = local.capacity, local.model.device.type == "cuda"
    rows = min(capacity.rows, 32 if on_gpu else 8)
    context = min(capacity.context_len, 8192 if on_gpu else 512)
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
    most = min(sizes[-1], rows * context) if on_gpu else min(sizes[-1], rows * context, 64)
    probes = [size for size in (sizes if on_gpu else (1, 8)) if size < min(most, GRAPH_TOKENS + 1)]
    probes.append(most)
    times = [seconds(spread(size), 1 if 640 < size <= GRAPH_TOKENS else 2) for size in probes]
    times = np.minimum.accumulate(times[::-1])[::-1].tolist()  # noise only ever adds time
    listed = sizes if local.layers.padded else sorted({*probes, sizes[-1]})
    by_tokens = [
        (size, float(np.interp(size, probes, times)) * max(1, size / most)) for size in listed
    ]

    def attention_s(segments: int, count: int) -> float:
        """For each (query, key) pair. Both steps have some context, so that they route alike."""
        far = context - count
        late, early = (
            seconds([Segment(row, start, count, 1) for row in range(segments)])
            for start in (far, far // 4)
        )
        return max((late - early) / max(1, segments * count * (far - far // 4)), _LEAST_S)

    chunk = max(1, min(capacity.tokens, context // 16))
    small = SMALL_TOKENS if chunk > SMALL_TOKENS else 0
    return StepCosts(
        tuple(by_tokens),
        local.layers.padded,
        context_token_s=attention_s(rows, 1),
        pair_s=attention_s(1, chunk),
        small_tokens=small,
        small_pair_s=attention_s(1, small) if small else 0.0,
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
