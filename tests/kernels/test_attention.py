from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.attention import plan_attention
from baton.kernels.batch import expand
from baton.kernels.weights import Heads, Norm
from tests.kernels.twins import DEVICE, Twins, triton_path

LAYERS = 2
UNUSED = 2**30  # a table entry that faults if it is followed


@dataclass
class Step:
    """Segments as (start, count), over a cache whose unseen slots all hold NaN."""

    segments: list[tuple[int, int]]
    padding: int = 0
    heads: int = 4
    kv_heads: int = 2
    dim: int = 16
    block_size: int = 64
    window: int | None = None
    norms: bool = True

    def fill(self, twins):
        size, longest = self.block_size, max(start + count for start, count in self.segments)
        self.table = torch.full((len(self.segments), longest // size + 1), UNUSED, dtype=torch.int32)
        free = torch.randperm(self.table.numel()).tolist()
        self.cache = torch.full((len(free), self.kv_heads, LAYERS, 2, size, self.dim), torch.nan)
        for row, (start, count) in enumerate(self.segments):
            oldest = max(0, start + 1 - (self.window or longest))
            seen = torch.arange(oldest // size * size, start + count)
            for index in (seen // size).unique():
                self.table[row, index] = free.pop()
            old = seen[seen < start]
            values = twins.randn(len(old), self.kv_heads, 2, self.dim)
            self.cache[self.table[row, old // size], :, 1, :, old % size] = values
        tokens = sum(count for _, count in self.segments)
        self.qkv = twins.randn(tokens + self.padding, (self.heads + 2 * self.kv_heads) * self.dim)
        self.qkv[tokens:] = torch.nan
        self.gains = twins.randn(2, 1, self.dim).unbind()
        angles = torch.rand(longest, self.dim // 2) * 7
        self.rotary = torch.cat([angles.cos(), angles.sin()], 1)
        return self

    def run(self, put, cache=None, first_block=0):
        cache = put(self.cache) if cache is None else cache
        rows = [(row, *segment) for row, segment in enumerate(self.segments)]
        ids = torch.zeros(len(rows), len(self.rotary), dtype=torch.int32)
        batch = expand(put(torch.tensor(rows, dtype=torch.int32)), put(ids), len(self.qkv))
        heads = Heads(self.heads, self.dim**-0.5, self.rotary.to(cache.device), self.window)
        attend = plan_attention(batch, cache, put(self.table + first_block), heads)
        norms = [Norm(put(gain[0]), 0.1) for gain in self.gains] if self.norms else []
        if len(rows) > 4:  # a plan serves layer after layer
            attend(put(self.qkv), 1, *norms)
        return attend(put(self.qkv), 1, *norms).unflatten(1, (-1, self.dim)), cache[first_block:]


STEPS = {
    "first token": Step([(0, 1)]),
    "one stream, split": Step([(700, 1)]),
    "uneven streams": Step([(5, 1), (63, 1), (64, 1), (900, 1), (0, 0), (130, 1), (1, 1), (9, 1)], 3),
    "prompt": Step([(0, 150)], 2),
    "decode, draft and chunk": Step([(300, 1), (500, 4), (127, 70)], 1),
    "parts that some tokens cannot see": Step([(1010, 30)], heads=2, kv_heads=1),
    "parts outside some windows": Step([(180, 100)], heads=1, kv_heads=1, window=70),
    "odd sizes": Step([(40, 1), (70, 50)], heads=9, kv_heads=3, dim=10, block_size=16, norms=False),
    "blocks of one": Step([(70, 1), (66, 5)], heads=2, dim=24, block_size=1, window=37),
    "large blocks": Step([(300, 1), (250, 9)], heads=15, kv_heads=1, dim=80, block_size=256),
    "window": Step([(200, 1), (3, 1), (150, 80), (0, 20)], window=70),
    "only padding": Step([(1, 0)], 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_attention_matches_and_writes_only_its_own_slots(twins, name):
    twins.check(STEPS[name].fill(twins).run, slack=2)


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


def test_attention_reaches_blocks_past_two_to_the_31(twins):
    step = Step([(200, 1), (130, 20)]).fill(twins)
    first = 2**31 // step.cache[0].numel()
    # Pages that nothing touches take no memory.
    cache = torch.empty(first + len(step.cache), *step.cache.shape[1:], dtype=twins.dtype, device=DEVICE)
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
