"""Choosing tokens from logits, and reporting their log-probabilities.

A logit becomes a score by logit bias, the repetition, frequency and presence penalties, min_tokens,
the grammar's mask and the temperature. Top-k, top-p and min-p then narrow the choice, in that
order, keeping ties. The sample is the best score once Gumbel noise is added. That noise is a hash
of seed, position and token id, so a draw depends on no state and on no other draw.
"""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels import device
from baton.kernels.gpu.sampling import TritonSampler
from baton.kernels.sampling_inputs import FORBIDDEN, LIMIT, Action, Draws, Rule
from baton.protocol.job import MAX_TOP_LOGPROBS

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


class Sampler(Protocol):
    def choose(self, logits: Tensor, draws: Draws, tokens: Tensor) -> None:
        """Fill `tokens` [draws] from `logits` [draws, vocab], which are left as they are."""

    def report(self, logits: Tensor, tokens: Tensor, counts: Tensor, reports: Tensor) -> None:
        """Fill `reports` [draws, REPORT_WORDS] with `counts` alternatives each; -1 skips one."""


def make_sampler(vocab_size: int, on: torch.device) -> Sampler:
    if device.uses_triton(torch.empty(0, device=on)):
        return TritonSampler(vocab_size, on)
    return HostSampler()


class HostSampler:
    def choose(self, logits: Tensor, draws: Draws, tokens: Tensor) -> None:
        table, all_rules = draws.token_table.numpy(), draws.rules.numpy()
        columns = (draws.actions, draws.rows, draws.positions, draws.mask_slots)
        for draw, (action, row, position, slot) in enumerate(torch.stack(columns, 1).tolist()):
            if action == Action.READ:
                tokens[draw] = int(table[row, position])
            elif action != Action.SKIP:
                scores = _finite(logits[draw]).numpy()
                _adjust(scores, all_rules[row], table[row, :position])
                if slot >= 0:
                    words = draws.masks[slot].numpy().view(np.uint8)
                    scores[
                        np.unpackbits(words, count=len(scores), bitorder="little") == 0
                    ] = -np.inf
                tokens[draw] = token = _pick(scores, all_rules[row], position)
                if action == Action.STORE:
                    table[row, position] = token

    def report(self, logits: Tensor, tokens: Tensor, counts: Tensor, reports: Tensor) -> None:
        for draw, count in enumerate(counts.tolist()):
            if count >= 0:
                logprobs = _finite(logits[draw]).log_softmax(0)
                top = logprobs.topk(count)
                floats = reports[draw].view(torch.float32)
                floats[0], floats[1 : 1 + count] = logprobs[tokens[draw]], top.values
                reports[draw, 1 + MAX_TOP_LOGPROBS :][:count] = top.indices


def _finite(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num(-LIMIT).clamp_(-LIMIT, LIMIT)


def _adjust(scores: Floats, rules: Ints, history: Ints) -> None:
    floats = rules.view(np.float32)
    listed, biased = rules[Rule.LISTED :: 2], rules[Rule.BIAS_COUNT]
    scores[listed[:biased]] += floats[Rule.LISTED + 1 :: 2][:biased]
    presence, frequency, repetition = floats[Rule.PRESENCE : Rule.REPETITION + 1]
    if repetition != 1:
        seen = scores[history].astype(np.float64)
        seen = np.where(seen > 0, seen / repetition, seen * repetition)
        scores[history] = seen.clip(-LIMIT, LIMIT)
    if presence or frequency:
        output, counts = np.unique(history[rules[Rule.PROMPT_LEN] :], return_counts=True)
        scores[output] -= counts.astype(np.float32) * frequency + presence
    if len(history) < rules[Rule.MIN_LEN]:
        scores[listed[biased:][: rules[Rule.STOP_COUNT]]] = FORBIDDEN


def _pick(scores: Floats, rules: Ints, position: int) -> int:
    coldness, top_p, log_min_p = rules.view(np.float32)[Rule.COLDNESS : Rule.LOG_MIN_P + 1]
    if coldness == 0 or scores.max() == -np.inf:
        return int(scores.argmax())
    scores *= coldness
    top, top_k = scores.max(), rules[Rule.TOP_K]
    floor = np.partition(scores, -top_k)[-top_k] if top_k else -np.inf
    if top_p < 1:
        ranked = np.sort(scores[scores >= floor])[::-1]
        mass = np.exp(ranked - top).cumsum(dtype=np.float64)
        floor = ranked[np.searchsorted(mass, top_p * mass[-1])]
    (kept,) = np.nonzero(scores >= max(floor, top + log_min_p))
    return int(kept[(scores[kept] + _gumbel(rules, position, kept.astype(np.uint32))).argmax()])


def _gumbel(rules: Ints, position: int, token_ids: NDArray[np.uint32]) -> Floats:
    low, high = rules[: Rule.SEED_HIGH + 1].view(np.uint32)[:, None]
    inner = _mix(_mix(low + 0x61C88647) + position)
    outer = _mix(_mix(high + inner) ^ low)
    bits = _mix(_mix(token_ids + inner) ^ outer)
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
    noise: Floats = -np.log(-np.log1p(-uniform))
    return noise


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A bijection in which each input bit flips half the output bits (Wellons's constants)."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    x ^= x >> 15
    return x
