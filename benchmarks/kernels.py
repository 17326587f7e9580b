"""Times each op on the GPU, beside the hardware's floor and the best that torch offers.

python -m benchmarks.kernels [--only TEXT]...

Every figure is the median of CUDA graph replays over copies of the data that together exceed the L2
cache. A floor is the op's least bytes or operations at the rate of a large sum or matrix product.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.kernels.attention import attend_latent, plan_attention
from baton.kernels.batch import expand
from baton.kernels.cache import stored_width
from baton.kernels.fp8 import E4M3, quantize
from baton.kernels.linear import mlp
from baton.kernels.moe import mixture
from baton.kernels.weights import Experts, Heads, Latent, Linear, Norm, pack

COPIES = 4
BLOCK_SIZE = 64
UNEVEN = (150, 300, 420, 600, 800, 900, 1200, 1500, 2000, 2600, 3300, 4200, 6000, 9000, 16000)

Run = Callable[[int], object]  # takes the index of a copy


@dataclass(frozen=True)
class Case:
    ours: Run
    peer: Run | None
    size_bytes: float
    operations: float


def randn(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=std)


def norm(width: int) -> Norm:
    return Norm(torch.ones(width, dtype=torch.bfloat16), 1e-6)


def time_us(run: Run) -> float:
    run(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(4 * COPIES):
            run(call % COPIES)
    times_ms: list[float] = []
    while len(times_ms) < 3 or sum(times_ms) < 30:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return statistics.median(times_ms) * 1e3 / (4 * COPIES)


def dense(tokens: int, hidden: int, width: int, fp8: bool = False) -> Case:
    x, out, gain = randn(tokens, hidden), randn(tokens, hidden), norm(hidden)
    ups = [randn(2 * width, hidden, std=0.02) for _ in range(COPIES)]
    downs = [randn(hidden, width, std=0.02) for _ in range(COPIES)]
    packed = [[pack(quantize(w)) if fp8 else pack(w) for w in stack] for stack in (ups, downs)]

    def ours(copy: int) -> None:
        mlp(x, Linear(packed[0][copy], norm=gain, activation="silu"), Linear(packed[1][copy]), out)

    def peer(copy: int) -> None:
        gate, up = F.linear(F.rms_norm(x, [hidden], gain.weight), ups[copy]).chunk(2, 1)
        out.addmm_(F.silu(gate) * up, downs[copy].T)

    weights, speedup = 3 * hidden * width, 2 if fp8 else 1
    return Case(ours, peer, 2 * weights / speedup, 2 * tokens * weights / speedup)


def experts(tokens: int, hidden: int = 2048, width: int = 768, fp8: bool = False) -> Case:
    count, top_k = 128, 8
    x, out, gain = randn(tokens, hidden), randn(tokens, hidden), norm(hidden)
    routers = [randn(count, hidden, std=0.02) for _ in range(COPIES)]
    up, down = randn(count, 2 * width, hidden, std=0.02), randn(count, hidden, width, std=0.02)
    packed = [pack(quantize(w)) if fp8 else pack(w) for w in (up, down)]
    layers = [Experts(gain, router, packed[0], packed[1], top_k) for router in routers]
    owners, every = torch.zeros(tokens, dtype=torch.int32), torch.arange(count)

    def peer(copy: int) -> None:
        normed = F.rms_norm(x, [hidden], gain.weight)
        logits, chosen = F.linear(normed, routers[copy]).topk(top_k)
        queue, pairs = chosen.flatten().sort()
        ends = torch.searchsorted(queue, every, right=True, out_int32=True)
        gate, value = F.grouped_mm(normed[pairs // top_k], up.mT, offs=ends).chunk(2, 1)
        y = F.grouped_mm(F.silu(gate) * value, down.mT, offs=ends)[pairs.argsort()]
        out[:, None].baddbmm_(logits.softmax(1)[:, None], y.view(tokens, top_k, hidden))

    used = statistics.mean(len((x @ r.T).topk(top_k).indices.unique()) for r in routers)
    weights = 3 * hidden * width / (2 if fp8 else 1)
    return Case(
        lambda copy: mixture(x, layers[copy], owners, out),
        peer,
        2 * used * weights,
        2 * tokens * top_k * weights,
    )


def attention(
    segments: list[tuple[int, int]], latent: bool = False, fp8: bool = False, dim: int = 128
) -> Case:
    """Segments are (start, count). Ours includes the norms, rotation and KV write."""
    plain = (4096 // dim, 1024 // dim, 2, dim, dim)
    heads, kv_heads, planes, width, dim = (16, 1, 1, 576, 512) if latent else plain
    tokens, longest = sum(count for _, count in segments), max(map(sum, segments))
    dtype = E4M3 if fp8 else torch.bfloat16
    needs = [-(-sum(segment) // BLOCK_SIZE) for segment in segments]
    shape = (sum(needs), kv_heads, COPIES, planes, BLOCK_SIZE, stored_width(width, dtype))
    cache = (randn(*shape).abs() / 8 if fp8 else randn(*shape)).to(dtype)
    runs = torch.randperm(sum(needs), dtype=torch.int32).split(needs)
    table = torch.nn.utils.rnn.pad_sequence(list(runs), batch_first=True)
    rows = torch.tensor([(row, *segment) for row, segment in enumerate(segments)]).int()
    ids = torch.zeros(len(rows), longest, dtype=torch.int32)
    batch = expand(rows, ids, tokens, streams_only=tokens == len(rows))
    rotary = torch.rand(longest, width - dim or dim)
    kind = Heads(heads, dim**-0.5, rotary, expanded=(128, 128) if latent else None)
    attend = plan_attention(batch, cache, table, kind, torch.bfloat16)
    qkv, gain = randn(tokens, (heads + planes * kv_heads) * width), norm(dim)

    ups = Latent(gain, *randn(2, heads, 128, dim, std=0.04))

    def ours(copy: int) -> Tensor:
        if latent:
            return attend_latent(attend, qkv[:, : heads * 192], qkv[:, -width:], copy, ups)
        return attend(qkv, copy, gain, gain)

    (start, count), peer = segments[0], None
    if len(set(segments)) == 1 and (start == 0 or count == 1) and not latent:
        q = randn(len(segments), heads, count, dim)
        kv = randn(COPIES, 2, len(segments), kv_heads, longest, dim)

        def peer(copy: int) -> None:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                F.scaled_dot_product_attention(q, *kv[copy], is_causal=count > 1, enable_gqa=True)

    both = 192 + 128 if latent else 2 * dim  # the widths of a key and a value, once expanded
    return Case(
        ours,
        peer,
        sum(map(sum, segments)) * kv_heads * planes * shape[-1] * cache.itemsize,
        sum(2 * heads * both * n * (start + (n + 1) / 2) for start, n in segments),
    )


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    yield "MLP 1,024 x 3,072, batch 1", partial(dense, 1, 1024, 3072)
    for fp8, label in ((False, ""), (True, "FP8 ")):
        for tokens in (1, 8, 256, 8192):
            name = f"{label}MLP 4,096 x 12,288, batch {tokens:,}"
            yield name, partial(dense, tokens, 4096, 12288, fp8)
        for tokens in (1, 64, 1024, 8192):
            yield f"{label}experts, batch {tokens:,}", partial(experts, tokens, fp8=fp8)
    for streams, context in ((1, 1024), (1, 32768), (64, 4096), (256, 1024)):
        yield f"decode {streams} x {context:,}", partial(attention, [(context - 1, 1)] * streams)
    streams_4k, uneven = [(4095, 1)] * 64, [(start, 1) for start in UNEVEN]
    yield "decode 64 x 4,096, FP8 cache", partial(attention, streams_4k, fp8=True)
    yield "decode 64 x 4,096, latent", partial(attention, streams_4k, latent=True)
    yield "decode, 15 uneven streams", partial(attention, uneven)
    yield "the same beside 300 tokens over 4,000", partial(attention, [*uneven, (4000, 300)])
    yield "drafts, 16 x 5 tokens over 4,000", partial(attention, [(4000, 5)] * 16)
    yield "prefill, 300 tokens over 8,000", partial(attention, [(8000, 300)])
    for tokens in (1024, 4096, 16384):
        yield f"prefill {tokens:,}", partial(attention, [(0, tokens)])
    for dim in (64, 256):
        yield f"prefill 4,096, heads of {dim}", partial(attention, [(0, 4096)], dim=dim)
    yield (
        "prefill, 2,048 tokens over 16,000, latent",
        partial(attention, [(16000, 2048)], latent=True),
    )
    yield "prefill 4,096, latent", partial(attention, [(0, 4096)], latent=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", help="run the cases whose name has this text")
    only = parser.parse_args().only or [""]
    torch.set_default_device("cuda")
    source, square = torch.rand(1 << 29), randn(8192, 8192)
    bytes_per_us = source.nbytes / time_us(lambda _: source.sum())
    operations_per_us = 2 * 8192**3 / time_us(lambda _: square @ square.T)
    rates = f"{bytes_per_us / 1e6:.2f} TB/s, {operations_per_us / 1e6:.0f} TFLOP/s"
    print(f"{torch.cuda.get_device_name()}: {rates}\n")
    print("| Case | Baton, µs | Floor, µs | torch, µs |\n| --- | --- | --- | --- |")
    for name, build in cases():
        if any(text in name for text in only):
            case = build()
            floor = max(case.size_bytes / bytes_per_us, case.operations / operations_per_us)
            peer = f"{time_us(case.peer):,.1f}" if case.peer else ""
            print(f"| {name} | {time_us(case.ours):,.1f} | {floor:,.1f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
