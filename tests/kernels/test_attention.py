import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.attention import attend_latent, plan_attention
from baton.kernels.batch import expand
from baton.kernels.cache import Rows, stored_width
from baton.kernels.fp8 import E4M3
from baton.kernels.weights import Heads, Latent, Norm
from tests.kernels.twins import DEVICE, TOLERANCE, Twins, triton_path

LAYERS = 2
UNUSED = 2**30  # a table entry that faults if it is followed


@dataclass
class Step:
    """Segments as (start, count), over a cache whose unseen slots all hold NaN."""

    segments: list[tuple[int, int]]
    padding: int = 0
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    block_size: int = 64
    window: int | None = None
    norms: bool = True
    rotated: int = 0  # if not 0, the cache is latent and this many of its `dim` columns rotate
    expands: bool = False
    streams_only: bool = False
    layer: int = 1

    def fill(self, twins):
        size, longest = self.block_size, max(start + count for start, count in self.segments)
        self.table = torch.full(
            (len(self.segments), longest // size + 1), UNUSED, dtype=torch.int32
        )
        free = torch.randperm(sum(sum(s) // size + 1 for s in self.segments)).tolist()
        planes = 1 if self.rotated else 2
        self.cache = torch.full(
            (len(free), self.kv_heads, LAYERS, planes, size, self.dim), torch.nan
        )
        for row, (start, count) in enumerate(self.segments):
            oldest = max(0, start + 1 - (self.window or longest))
            seen = torch.arange(oldest // size * size, start + count)
            for index in (seen // size).unique():
                self.table[row, index] = free.pop()
            old = seen[seen < start]
            values = twins.randn(len(old), self.kv_heads, planes, self.dim)
            self.cache[self.table[row, old // size], :, self.layer, :, old % size] = values
        tokens = sum(count for _, count in self.segments)
        self.qkv = twins.randn(
            tokens + self.padding, (self.heads + planes * self.kv_heads) * self.dim
        )
        self.qkv[tokens:] = torch.nan
        self.gains = twins.randn(2, 1, self.dim - self.rotated).unbind()
        angles = torch.rand(longest, (self.rotated or self.dim) // 2) * 7
        self.rotary = torch.cat([angles.cos(), angles.sin()], 1)
        return self

    def plan(self, put, cache, first_block=0):
        rows = [(row, *segment) for row, segment in enumerate(self.segments)]
        ids = torch.zeros(len(rows), len(self.rotary), dtype=torch.int32)
        segments = put(torch.tensor(rows, dtype=torch.int32))
        batch = expand(segments, put(ids), len(self.qkv), self.streams_only)
        widths = (128, 128) if self.expands else None
        heads = Heads(self.heads, self.dim**-0.5, self.rotary.to(cache.device), self.window, widths)
        return plan_attention(
            batch, cache, put(self.table + first_block), heads, put(self.qkv).dtype
        )

    def run(self, put, cache=None, first_block=0):
        cache = put(self.cache) if cache is None else cache
        attend = self.plan(put, cache, first_block)
        q_norm, k_norm = (Norm(put(gain[0]), 0.1) if self.norms else None for gain in self.gains)
        for _ in range(2 if len(self.segments) > 4 else 1):  # a plan serves layer after layer
            out = attend(put(self.qkv), self.layer, None if self.rotated else q_norm, k_norm)
        return out.unflatten(1, (self.heads, -1)), cache[first_block:]


UNEVEN = [(5, 1), (63, 1), (64, 1), (900, 1), (0, 0), (130, 1), (1, 1), (9, 1)]
STEPS = {
    "first token": Step([(0, 1)]),
    "one stream, split": Step([(700, 1)]),
    "uneven streams": Step(UNEVEN, 3),
    "streams alone": Step(UNEVEN, 3, streams_only=True),
    "prompt": Step([(0, 150)], 2),
    "decode, draft and chunk": Step([(300, 1), (500, 4), (127, 70)], 1),
    "parts that some tokens cannot see": Step([(1010, 30)], heads=2, kv_heads=1),
    "parts outside some windows": Step([(180, 100)], heads=1, kv_heads=1, window=70),
    "odd sizes": Step([(40, 1), (70, 50)], heads=9, kv_heads=3, dim=10, block_size=16, norms=False),
    "blocks of one": Step([(70, 1), (66, 5)], heads=2, dim=24, block_size=1, window=37),
    "large blocks": Step([(300, 1), (250, 9)], heads=15, kv_heads=1, dim=80, block_size=256),
    "window": Step([(200, 1), (3, 1), (150, 80), (0, 20)], window=70),
    "wide heads": Step([(70, 1), (60, 40)], heads=2, kv_heads=1, dim=256),
    "many heads to one": Step([(70, 1), (60, 3)], heads=34, kv_heads=1, dim=16),
    "latent": Step([(300, 1), (0, 1), (200, 7), (0, 9)], 1, 16, 1, dim=80, rotated=16),
    "latent, one stream": Step([(300, 1)], heads=20, kv_heads=1, dim=28, block_size=8, rotated=4),
    "latent streams alone": Step(UNEVEN[:3], 1, 4, 1, dim=80, rotated=16, streams_only=True),
    "the first page of the cache": Step([(2, 5)], layer=0),
    "the last page of the cache": Step([(2, 5)], layer=LAYERS - 1),
    "only padding": Step([(1, 0)], 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_attention_matches_and_writes_only_its_own_slots(twins, name):
    twins.check(STEPS[name].fill(twins).run, slack=2)


LONG = {
    "three heads to one": Step(
        [(200, 1), (70, 400)], heads=6, dim=128, block_size=128, norms=False
    ),
    "a window that leaves half a run": Step([(1100, 300), (0, 200)], dim=128, window=1030),
    "wide heads in a window": Step([(5, 1), (900, 333), (64, 2)], dim=256, window=500),
    "sixteen heads to one": Step([(1010, 30), (0, 130)], 3, heads=32, dim=128),
    **{name: STEPS[name] for name in STEPS if STEPS[name].dim in (64, 256)},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONG)
def test_the_kernel_for_large_steps_matches(name, monkeypatch):
    monkeypatch.setattr("baton.kernels.gpu.attention.SMALL_TOKENS", 1)
    twins = Twins(torch.bfloat16)
    twins.check(LONG[name].fill(twins).run, slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize("small_tokens", [1, 1024])
@pytest.mark.parametrize(("dim", "window"), [(64, None), (128, None), (128, 90), (256, 90)])
def test_random_steps_in_a_small_cache_match(dim, window, small_tokens, monkeypatch):
    """With so few blocks, each kind of tile soon meets both ends of the cache."""
    monkeypatch.setattr("baton.kernels.gpu.attention.SMALL_TOKENS", small_tokens)
    twins, choose = Twins(torch.bfloat16), random.Random(0).choice
    torch.manual_seed(0)
    sizes = (1, 2, 31, 63, 64, 65, 127, 128, 200)
    for _ in range(100):
        segments = [(choose(sizes) - 1, choose(sizes)) for _ in range(choose((1, 2, 3)))]
        step = Step(segments, choose((1, 5)), dim=dim, window=window, layer=choose(range(LAYERS)))
        twins.check(step.fill(twins).run, slack=3)


@pytest.mark.gpu
@pytest.mark.parametrize("chunk", [300, 2100])
def test_a_full_size_mixed_step_matches(twins, chunk):
    streams = [(start, 1) for start in (150, 600, 900, 2600, 9000, *range(60, 100))]
    step = Step([*streams, (3000, 5), (1500, chunk)], 7, heads=32, kv_heads=4, dim=128)
    twins.check(step.fill(twins).run, slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "window"), [(128, None), (256, 300)])
def test_more_streams_than_programs_match(twins, dim, window):
    streams = [(start, 1) for start in (9000, *range(0, 600, 3))]
    step = Step(streams, 7, heads=16, kv_heads=4, dim=dim, window=window, streams_only=True)
    twins.check(step.fill(twins).run, slack=2)


@pytest.mark.parametrize("name", ["uneven streams", "window", "blocks of one"])
def test_the_torch_version_is_attention_over_each_tokens_own_keys(name):
    step = STEPS[name].fill(Twins(torch.float32))
    out, cache = step.run(torch.clone)
    places = [(row, at) for row, (s, n) in enumerate(step.segments) for at in range(s, s + n)]
    for token, (row, position) in enumerate(places):
        q, k, v = step.qkv[token].view(-1, step.dim).split([step.heads, *[step.kv_heads] * 2])
        turn = torch.complex(*step.rotary[position].chunk(2))
        q, k = (
            torch.complex(*F.rms_norm(x, [step.dim], gain[0], 0.1).chunk(2, 1)) * turn
            for x, gain in zip((q, k), step.gains, strict=True)
        )
        q, k = (torch.cat([x.real, x.imag], 1) for x in (q, k))
        seen = torch.arange(position + 1)[-(step.window or position + 1) :]
        kv = cache[step.table[row, seen // step.block_size], :, 1, :, seen % step.block_size]
        torch.testing.assert_close(kv[-1], torch.stack([k, v], 1))
        keys, values = kv.repeat_interleave(step.heads // step.kv_heads, 1).unbind(2)
        weights = (torch.einsum("hd,khd->hk", q, keys) * step.dim**-0.5).softmax(1)
        torch.testing.assert_close(out[token], torch.einsum("hk,khd->hd", weights, values))
    assert not out[len(places) :].any()


@pytest.mark.parametrize("name", ["decode, draft and chunk", "blocks of one", "latent"])
def test_an_fp8_cache_costs_only_rounding(twins, name):
    step = STEPS[name].fill(twins)
    step.cache *= torch.rand(*step.cache.shape[:-1], 1) + 0.2  # each row's own scale
    shape = (*step.cache.shape[:-1], stored_width(step.dim, E4M3))
    cache, rows = torch.empty(shape, dtype=E4M3), step.cache.flatten(0, -2)
    Rows(cache).write(0, torch.arange(len(rows)), rows)
    exact, _ = step.run(torch.clone)
    twins.assert_close(
        step.run(torch.clone, cache.clone())[0], exact, 0.15 / TOLERANCE[twins.dtype]
    )
    twins.check(lambda put: step.run(put, put(cache))[0], slack=2, rounding=0.06)


def test_latent_attention_is_attention_over_the_expanded_keys_and_values(twins):
    step = Step([(0, 9)], heads=3, kv_heads=1, dim=40, rotated=8).fill(twins)
    q, kv, gain = twins.randn(9, 3 * 20), twins.randn(9, 40), step.gains[1][0]
    key_up, value_up = twins.randn(3, 12, 32, std=0.2), twins.randn(3, 10, 32)

    def compute(put):
        latent = Latent(Norm(put(gain), 0.1), put(key_up), put(value_up))
        return attend_latent(step.plan(put, put(step.cache)), put(q), put(kv), 1, latent)

    def rotate(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.complex(*step.rotary.chunk(2, -1))
        return torch.cat([turned.real, turned.imag], -1)

    compressed, heads = F.rms_norm(kv[:, :32], [32], gain, 0.1), q.view(9, 3, 20).transpose(0, 1)
    queries = torch.cat([heads[..., :12], rotate(heads[..., 12:])], -1)
    keys = torch.cat([compressed @ key_up.mT, rotate(kv[:, 32:]).expand(3, -1, -1)], -1)
    expected = F.scaled_dot_product_attention(
        queries, keys, compressed @ value_up.mT, is_causal=True, scale=40**-0.5
    )
    torch.testing.assert_close(compute(torch.clone), expected.transpose(0, 1).flatten(1))
    twins.check(compute, slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [16, 64])
@pytest.mark.parametrize("room", [9000, 2500])
def test_expanded_chunks_match_beside_those_that_stay_compressed(block_size, room, monkeypatch):
    monkeypatch.setattr("baton.kernels.gpu.hopper.expanded._MOST_BYTES", room * 2 * (576 + 1024))
    twins = Twins(torch.bfloat16)
    segments = [(300, 1), (200, 7), (0, 333), (0, 0), (1900, 64), (5, 1), (700, 200), (130, 63)]
    step = Step(segments, 5, 4, 1, 576, block_size, rotated=64, expands=True).fill(twins)
    q, kv = twins.randn(len(step.qkv), 4 * 192, std=2), twins.randn(len(step.qkv), 576)
    ups = twins.randn(2, 4, 128, 512, std=512**-0.5)

    def compute(put):
        latent = Latent(Norm(put(step.gains[1][0]), 0.1), *map(put, ups))
        attend = step.plan(put, put(step.cache))
        outs = [attend_latent(attend, put(q), put(kv), 1, latent) for _ in range(2)]
        if outs[0].is_cuda:
            expanded = [2, 4, 6] if room > 3500 else [2, 4]
            assert attend.expansion.chosen.nonzero()[:, 0].tolist() == expanded
        return outs

    twins.check(compute, slack=2)


@pytest.mark.parametrize("small_tokens", [pytest.param(1, marks=pytest.mark.gpu), 1024])
def test_attention_reaches_blocks_past_two_to_the_31(twins, small_tokens, monkeypatch):
    monkeypatch.setattr("baton.kernels.gpu.attention.SMALL_TOKENS", small_tokens)
    step = Step([(200, 1), (130, 20)]).fill(twins)
    first = 2**31 // step.cache[0].numel()
    # Pages that nothing touches take no memory.
    cache = torch.empty(
        first + len(step.cache), *step.cache.shape[1:], dtype=twins.dtype, device=DEVICE
    )
    cache[first:] = step.cache
    expected = step.run(torch.clone)
    with triton_path():
        actual = step.run(twins.put, cache, first)
    for got, want in zip(actual, expected, strict=True):
        twins.assert_close(got, want, slack=2)


def test_expand_matches_for_many_segments_with_gaps():
    torch.manual_seed(0)
    segments = torch.stack([torch.randperm(150), *torch.randint(0, 4, (3, 150))], 1).int()
    table = torch.randint(1, 999, (150, 8), dtype=torch.int32)
    tokens = int(segments[:, 2].sum()) + 40
    expected = expand(segments, table, tokens)
    with triton_path():
        actual = expand(segments.to(DEVICE), table.to(DEVICE), tokens)
    ids = [table[row, at] for row, s, n, _ in segments.tolist() for at in range(s, s + n)]
    assert expected.token_ids.tolist() == ids + [0] * 40
    for field in ("ends", "token_ids", "positions", "owners"):
        assert getattr(actual, field).tolist() == getattr(expected, field).tolist()
