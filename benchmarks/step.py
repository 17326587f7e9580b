"""Times loading and whole steps on random weights, with no scheduler and no network.

python -m benchmarks.step MODEL [--only TEXT]... [--profile] [--set KEY=VALUE]...
"""

import argparse
import json
import random
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from baton.engine.compute.load import Compute, load_compute
from baton.engine.models.resolve import resolve_model
from baton.engine.plan import RowSetup, RowWrite, Segment, StepPlan, TokenMask, attended_pairs
from baton.protocol.job import SamplingParams
from baton.protocol.settings.worker import WorkerSettings


@dataclass(frozen=True)
class Workload:
    streams: int = 0
    context: int = 1024  # of each stream
    chunk: int = 0  # prompt tokens in the same step
    chunk_start: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)
    masked: bool = False


WARM = {"temperature": 0.8}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
WORKLOADS = {
    **{f"decode {n}": Workload(n) for n in (1, 4, 16, 64, 256)},
    "decode 256, short": Workload(256, 256),
    "decode 1, long": Workload(1, 32_000),
    **{f"mixed 32 + {n}": Workload(32, 2048, n, 2048) for n in (224, 352, 480)},
    **{f"prefill {n}": Workload(chunk=n) for n in (128, 1024, 4096, 8192)},
    "sample 1, top-k and top-p": Workload(1, sampling=WARM | {"top_k": 20, "top_p": 0.95}),
    "sample 64, temperature": Workload(64, sampling=WARM),
    "sample 64, top-k and top-p": Workload(64, sampling=WARM | {"top_k": 20, "top_p": 0.95}),
    "sample 64, top-p and penalties": Workload(64, sampling=WARM | PENALTIES | {"top_p": 0.9}),
    "sample 64, masks": Workload(64, masked=True),
    "sample 64, top-5 logprobs": Workload(64, sampling={"logprobs": 5}),
}


def prepare(compute: Compute, workload: Workload, vocab_size: int) -> StepPlan | None:
    """The plan of the workload's step, with its rows' writes. None if it does not fit."""
    spans = [(workload.context, 1)] * workload.streams
    spans += [(workload.chunk_start, workload.chunk)] * bool(workload.chunk)
    plan, used = StepPlan(), 0
    for row, (start, count) in enumerate(spans):
        length, params = start + count, SamplingParams(max_tokens=1, seed=row, **workload.sampling)
        blocks = -(-length // compute.block_size)
        plan.setups.append(RowSetup(row, length // 2, params))
        plan.token_writes.append(RowWrite(row, 0, random.choices(range(vocab_size), k=length)))
        plan.block_writes.append(RowWrite(row, 0, list(range(used, used := used + blocks))))
        plan.segments.append(Segment(row, start, count, 1))
        if length > compute.context_len or count > compute.step_tokens:
            return None
    return plan if used <= compute.blocks and len(spans) <= compute.rows else None


def run(
    compute: Compute, plan: StepPlan, masks: dict[int, TokenMask], steps: int
) -> tuple[float, float, float]:
    """Seconds a step, with one always queued: in all, on the device, and to launch it."""
    device, host, pending = [], [], []
    began = time.perf_counter()
    for _ in range(steps):
        before = time.perf_counter()
        compute.runner.forward(plan)
        pending.append(compute.runner.sample(masks))
        host.append(time.perf_counter() - before)
        if len(pending) == 2:
            device.append(pending.pop(0).result().device_s)
    device.append(pending[0].result().device_s)
    return (time.perf_counter() - began) / steps, statistics.median(device), statistics.median(host)


def profile(compute: Compute, plan: StepPlan, masks: dict[int, TokenMask]) -> None:
    """Each kernel is charged from the end of the one before, since they start early and wait."""
    steps = 3
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run(compute, plan, masks, steps)
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    spent, reached = defaultdict(list), 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        spent[event.name].append(event.time_range.end - max(reached, event.time_range.start))
        reached = event.time_range.end
    for name, times in sorted(spent.items(), key=lambda item: -sum(item[1]))[:16]:
        print(f"    {sum(times) / steps:9.1f} us in {len(times) // steps:4} x {name[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, or a folder with a config and a tokenizer")
    parser.add_argument("--only", action="append", help="run the workloads whose names hold this")
    parser.add_argument("--profile", nargs="*", help="list GPU kernels for these workloads, or all")
    parser.add_argument(
        "--set", action="append", default=[], help="a worker setting; VALUE is JSON"
    )
    arguments = parser.parse_args()
    sections: dict[str, dict[str, object]] = defaultdict(dict)
    for setting in arguments.set:
        key, value = setting.split("=")
        sections[key.split(".")[0]][key.split(".")[1]] = json.loads(value)

    spec = resolve_model(arguments.model, random_weights=True)
    began = time.perf_counter()

    def progress(text: str) -> None:
        print(f"{time.perf_counter() - began:5.1f} s  {text}", flush=True)

    settings = WorkerSettings.model_validate(sections)
    compute = load_compute(spec, settings, gpu_share=1.0, progress=progress)
    progress(f"ready, with {compute.blocks} blocks of {compute.block_size} tokens")
    print(f"{'ms a step':32}{'in all':>9}{'device':>9}{'launch':>9}{'foreseen':>9}")
    words = np.random.default_rng(0).integers(2**31, size=-(-spec.vocab_size // 32), dtype=np.int32)
    for name, workload in WORKLOADS.items():
        if arguments.only and not any(text in name for text in arguments.only):
            continue
        if (first := prepare(compute, workload, spec.vocab_size)) is None:
            continue
        masks = dict.fromkeys(range(workload.streams * workload.masked), words)
        plan = StepPlan(segments=first.segments)
        _, device_s, _ = run(compute, first, masks, 1)
        times = run(compute, plan, masks, max(3, min(100, int(0.2 / device_s))))
        foreseen = compute.costs.seconds(
            workload.streams + workload.chunk,
            workload.streams * workload.context,
            attended_pairs(workload.chunk_start, workload.chunk),
        )
        print(f"{name:32}" + "".join(f"{1e3 * s:9.3f}" for s in (*times, foreseen)), flush=True)
        if arguments.profile is not None and name in (arguments.profile or WORKLOADS):
            profile(compute, plan, masks)


if __name__ == "__main__":
    main()
