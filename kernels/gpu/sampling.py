"""The sampler on a GPU. Every kernel reads its draw's rules, and skips what they do not ask for.

1. `_mark` notes the few tokens that have a bias, a ban or a history, in one word for each token.
2. `_score` scores the vocabulary in parallel chunks, and keeps each chunk's noisy best.
3. `_choose` takes the best of those. Under top-k, top-p or min-p it searches the scores instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import sampling_inputs as inputs
from baton.kernels.gpu.launch import launch, padded, release, wait
from baton.kernels.gpu.sampling_filters import narrowed_choice
from baton.kernels.gpu.sampling_logprobs import finite, report_logprobs
from baton.kernels.sampling_inputs import Action, Draws, Rule

_DRAWS_AT_ONCE = 128  # bounds the scratch memory
_MARKERS = 8  # programs that share one draw's history

_FORBIDDEN, _RULE_WORDS = tl.constexpr(inputs.FORBIDDEN), tl.constexpr(inputs.RULE_WORDS)
_SKIP, _SAMPLE, _STORE, _READ = (tl.constexpr(action.value) for action in Action)
_SEED_LOW, _SEED_HIGH, _PROMPT_LEN, _MIN_LEN, _TOP_K, _BIAS_COUNT, _STOP_COUNT = (
    tl.constexpr(rule.value) for rule in Rule if rule < Rule.COLDNESS
)
_COLDNESS, _TOP_P, _LOG_MIN_P, _PRESENCE, _FREQUENCY, _REPETITION, _LISTED = (
    tl.constexpr(rule.value) for rule in Rule if rule >= Rule.COLDNESS
)
# A mark's low bits are 1 + the token's place among the biases, or all ones for a ban. Then comes a
# bit for being in the prompt, and above it the count in the output.
_BANNED = tl.constexpr(inputs.MAX_LISTED + 1)
_IN_PROMPT = tl.constexpr(inputs.MAX_LISTED + 2)
_IN_OUTPUT = tl.constexpr(2 * (inputs.MAX_LISTED + 2))


class TritonSampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._width = padded(vocab_size)
        self._chunk = min(2048, self._width)
        self._chunks = triton.cdiv(vocab_size, self._chunk)
        wide, narrow = (_DRAWS_AT_ONCE, vocab_size), (_DRAWS_AT_ONCE, self._chunks)
        self._marks = torch.zeros(wide, dtype=torch.int32, device=device)  # `_score` clears them
        self._scores, self._noisy = (torch.empty(wide, device=device) for _ in range(2))
        self._bests = torch.empty(narrow, device=device)
        self._best_ids = torch.empty(narrow, dtype=torch.int32, device=device)

    def choose(self, logits: Tensor, draws: Draws, tokens: Tensor) -> None:
        vocab, table = logits.shape[1], (draws.token_table, draws.token_table.stride(0))
        scratch = self._scores, self._noisy, self._bests, self._best_ids
        for first in range(0, len(logits), _DRAWS_AT_ONCE):
            part = slice(first, first + _DRAWS_AT_ONCE)
            count = len(tokens[part])
            which = draws.actions[part], draws.rows[part], draws.positions[part], draws.rules
            launch(_mark, (count, _MARKERS), *which, *table, self._marks, vocab, 512)
            launch(
                _score, (count, self._chunks), *which, logits[part], logits.stride(0),
                draws.mask_slots[part], draws.masks, self._marks, *scratch, vocab, self._chunk,
                num_warps=8,
            )  # fmt: skip
            launch(
                _choose, (count,), *which, *table, tokens[part], *scratch, vocab, self._chunks,
                self._width // self._chunk, min(8192, self._width), num_warps=16,
            )  # fmt: skip

    def report(self, logits: Tensor, tokens: Tensor, counts: Tensor, reports: Tensor) -> None:
        report_logprobs(logits, tokens, counts, reports)


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _is_narrowed(rules: tl.tensor) -> tl.tensor:
    narrows = (tl.load(rules + _TOP_K) > 0) | (_float(rules + _TOP_P) < 1)
    return (narrows | (_float(rules + _LOG_MIN_P) > float("-inf"))) & (
        _float(rules + _COLDNESS) > 0
    )


@triton.jit
def _is_penalized(rules: tl.tensor) -> tl.tensor:
    by_count = (_float(rules + _PRESENCE) != 0) | (_float(rules + _FREQUENCY) != 0)
    return by_count | (_float(rules + _REPETITION) != 1)


@triton.jit
def _mark(
    actions: tl.tensor, rows: tl.tensor, positions: tl.tensor, rules: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, marks: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait()
    release()
    draw = tl.program_id(0).to(tl.int64)
    action = tl.load(actions + draw)
    if (action == _SAMPLE) | (action == _STORE):
        row, position = tl.load(rows + draw).to(tl.int64), tl.load(positions + draw)
        rules += row * _RULE_WORDS
        marks += draw * VOCAB
        first, step = tl.program_id(1) * BLOCK, tl.num_programs(1) * BLOCK
        biases = tl.load(rules + _BIAS_COUNT)
        bans = tl.where(position < tl.load(rules + _MIN_LEN), tl.load(rules + _STOP_COUNT), 0)
        for start in range(first, biases + bans, step):
            places = start + tl.arange(0, BLOCK)
            live = places < biases + bans
            ids = tl.load(rules + _LISTED + 2 * places, live, 0)
            tl.atomic_or(
                marks + ids, tl.where(places < biases, places + 1, _BANNED), live, "relaxed"
            )
        if _is_penalized(rules):
            prompt_len = tl.load(rules + _PROMPT_LEN)
            for start in range(first, position, step):
                places = start + tl.arange(0, BLOCK)
                live = places < position
                ids = tl.load(table + row * table_stride + places, live, 0)
                tl.atomic_or(marks + ids, _IN_PROMPT, live & (places < prompt_len), "relaxed")
                tl.atomic_add(marks + ids, _IN_OUTPUT, live & (places >= prompt_len), "relaxed")


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _gumbel(rules: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    low = tl.load(rules + _SEED_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(rules + _SEED_HIGH).to(tl.uint32, bitcast=True)
    inner = _mix(_mix(low + 0x61C88647) + position.to(tl.uint32))
    outer = _mix(_mix(high + inner) ^ low)
    bits = _mix(_mix(ids.to(tl.uint32) + inner) ^ outer)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round away the small values that win.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _adjusted(x: tl.tensor, marks: tl.tensor, rules: tl.tensor) -> tl.tensor:
    listed = marks & _BANNED
    biased = (listed > 0) & (listed != _BANNED)
    x += tl.load(rules + _LISTED + 2 * listed - 1, biased, 0).to(tl.float32, bitcast=True)
    repetition = _float(rules + _REPETITION)
    repeated = finite(tl.where(x > 0, x / repetition, x * repetition))
    x = tl.where((marks & ~_BANNED) != 0, repeated, x)
    counts = (marks.to(tl.uint32) // _IN_OUTPUT).to(tl.float32)
    x -= tl.where(counts > 0, counts * _float(rules + _FREQUENCY) + _float(rules + _PRESENCE), 0)
    return tl.where(listed == _BANNED, _FORBIDDEN, x)


@triton.jit
def _score(
    actions: tl.tensor, rows: tl.tensor, positions: tl.tensor, rules: tl.tensor, logits: tl.tensor,
    logit_stride: tl.tensor, mask_slots: tl.tensor, masks: tl.tensor, marks: tl.tensor,
    scores: tl.tensor, noisy: tl.tensor, bests: tl.tensor, best_ids: tl.tensor, VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    wait()
    release()
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    action = tl.load(actions + draw)
    if (action == _SAMPLE) | (action == _STORE):
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        live, at = ids < VOCAB, draw * VOCAB + ids
        x = finite(tl.load(logits + draw * logit_stride + ids, live, 0))
        rules += tl.load(rows + draw).to(tl.int64) * _RULE_WORDS
        listed = tl.load(rules + _BIAS_COUNT) + tl.load(rules + _STOP_COUNT)
        if _is_penalized(rules) | (listed > 0):
            marked = tl.load(marks + at, live, 0)
            tl.debug_barrier()  # another warp may hold a copy of a mark that this one clears
            tl.store(marks + at, 0, marked != 0)
            x = _adjusted(x, marked, rules)
        x = tl.where(live, x, float("-inf"))
        slot = tl.load(mask_slots + draw).to(tl.int64)
        if slot >= 0:
            words = tl.load(masks + slot * ((VOCAB + 31) // 32) + ids // 32, live, 0)
            x = tl.where(((words >> (ids % 32)) & 1) != 0, x, float("-inf"))
        coldness, y = _float(rules + _COLDNESS), x
        if coldness > 0:
            x *= coldness
            y = x + _gumbel(rules, tl.load(positions + draw), ids)
        summary = draw * tl.num_programs(1) + chunk
        if _is_narrowed(rules):
            tl.store(scores + at, x, live)
            tl.store(noisy + at, y, live)
            y = x  # so that `_choose` learns the top score
        best, place = tl.max(y, 0, return_indices=True)
        tl.store(bests + summary, best)
        tl.store(best_ids + summary, chunk * CHUNK + place)


@triton.jit
def _choose(
    actions: tl.tensor, rows: tl.tensor, positions: tl.tensor, rules: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, tokens: tl.tensor, scores: tl.tensor, noisy: tl.tensor,
    bests: tl.tensor, best_ids: tl.tensor, VOCAB: tl.constexpr, CHUNKS: tl.constexpr,
    CHUNK_LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait()
    release()
    draw = tl.program_id(0).to(tl.int64)
    action = tl.load(actions + draw)
    if action != _SKIP:
        row = tl.load(rows + draw).to(tl.int64)
        table += row * table_stride + tl.load(positions + draw)
        rules += row * _RULE_WORDS
        if action == _READ:
            token = tl.load(table)
        else:
            chunks = tl.arange(0, CHUNK_LANES)
            values = tl.load(bests + draw * CHUNKS + chunks, chunks < CHUNKS, float("-inf"))
            top, chunk = tl.max(values, 0, return_indices=True)
            token = tl.load(best_ids + draw * CHUNKS + chunk)
            if _is_narrowed(rules) & (top > float("-inf")):
                token = narrowed_choice(
                    scores + draw * VOCAB, noisy + draw * VOCAB, top, tl.load(rules + _TOP_K),
                    _float(rules + _TOP_P), _float(rules + _LOG_MIN_P), VOCAB, BLOCK,
                )  # fmt: skip
            if action == _STORE:
                tl.store(table, token)
        tl.store(tokens + draw, token)
