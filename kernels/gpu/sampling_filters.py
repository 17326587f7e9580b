"""Top-k, top-p and min-p for one draw, in a few sweeps over its scores and with no sorting.

Top-k's threshold is found by a search that a good first guess nearly always ends at once. Top-p's
is never found: the noisy best token is accepted if the tokens above it hold less than `top_p` of
the mass, and otherwise the noisy best of those tokens is tried.
"""

import triton
import triton.language as tl

# The noise spans less than this, so a score this far below the top can never be chosen.
_REACH = tl.constexpr(32.0)


@triton.jit
def narrowed_choice(
    scores: tl.tensor, noisy: tl.tensor, top: tl.tensor, top_k: tl.tensor, top_p: tl.tensor,
    log_min_p: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    floor = top - _REACH
    if top_k > 0:
        floor = _kth_score(scores, top, top_k, VOCAB, BLOCK)
    least = tl.maximum(floor, top + log_min_p)
    bar = tl.full((), float("-inf"), tl.float32)
    total, token = _survey(scores, noisy, top, floor, least, bar, VOCAB, BLOCK)
    unsure = top_p < 1
    while unsure:
        bar = tl.load(scores + token)
        above, rival = _survey(scores, noisy, top, floor, least, bar, VOCAB, BLOCK)
        unsure = (above >= top_p * total) & (above > 0)
        token = tl.where(unsure, rival, token)
    return token


@triton.jit
def _survey(
    scores: tl.tensor, noisy: tl.tensor, top: tl.tensor, floor: tl.tensor, least: tl.tensor,
    bar: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Of the scores above `bar`: the mass of those from `floor` up, the noisy best from `least`."""
    lanes = tl.arange(0, BLOCK)
    mass = tl.zeros((BLOCK,), tl.float32)
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    best_starts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        live = start + lanes < VOCAB
        x = tl.load(scores + start + lanes, live, float("-inf"))
        y = tl.load(noisy + start + lanes, live, float("-inf"))
        mass += tl.where((x > bar) & (x >= floor), tl.exp(x - top), 0)
        better = (x > bar) & (x >= least) & (y > best)
        best, best_starts = tl.where(better, y, best), tl.where(better, start, best_starts)
    return tl.sum(mass), tl.min(tl.where(best == tl.max(best), best_starts + lanes, VOCAB - 1))


@triton.jit
def _kth_score(
    scores: tl.tensor, top: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The k-th highest score, or the lowest within reach if that is higher."""
    lanes = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(scores + start + lanes, start + lanes < VOCAB, float("-inf"))
        peaks = tl.maximum(peaks, x)
    # The k-th peak is no higher than the k-th score, and equal unless two winners share a lane.
    low, step = top - _REACH, tl.full((), _REACH, tl.float32)
    for _ in range(16):
        step /= 2
        low = tl.where(tl.sum((peaks >= low + step).to(tl.int32)) >= k, low + step, low)

    high, sweeps = top, 0
    while low < high:
        middle = low / 2 + high / 2
        probe = tl.where((sweeps < 2) | (middle >= high) | (middle < low), low, middle)
        counts = tl.zeros((BLOCK,), tl.int32)
        over = tl.full((BLOCK,), float("inf"), tl.float32)
        under = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            x = tl.load(scores + start + lanes, start + lanes < VOCAB, float("-inf"))
            counts += (x > probe).to(tl.int32)
            over = tl.where(x > probe, tl.minimum(over, x), over)
            under = tl.where(x > probe, under, tl.maximum(under, x))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(over), low)
        high = tl.where(count == k, low, tl.where(count < k, tl.max(under), high))
        sweeps += 1
    return low
