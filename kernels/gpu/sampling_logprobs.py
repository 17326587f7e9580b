"""Log-probabilities on a GPU: chunks are summarized in parallel, and only the best are reread."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.launch import launch, padded, release, wait
from baton.kernels.sampling_inputs import LIMIT, REPORT_WORDS
from baton.protocol.job import MAX_TOP_LOGPROBS

_LIMIT, _REPORT_WORDS = tl.constexpr(LIMIT), tl.constexpr(REPORT_WORDS)
_FIRST_ID = tl.constexpr(1 + MAX_TOP_LOGPROBS)


def report_logprobs(logits: Tensor, tokens: Tensor, counts: Tensor, reports: Tensor) -> None:
    draws, vocab = logits.shape
    width = padded(vocab)
    chunk = min(4096, width)
    chunks = triton.cdiv(vocab, chunk)
    peaks, masses = (logits.new_empty((draws, chunks), dtype=torch.float32) for _ in range(2))
    shared = logits, logits.stride(0), counts, peaks, masses, vocab, chunk
    launch(_summarize, (draws, chunks), *shared, num_warps=8)
    launch(_rank, (draws,), *shared, chunks, width // chunk, tokens, reports, num_warps=8)


@triton.jit
def finite(logits: tl.tensor) -> tl.tensor:
    x = logits.to(tl.float32)
    return tl.where(x > -_LIMIT, tl.minimum(x, _LIMIT), -_LIMIT)  # NaN fails the comparison


@triton.jit
def _load_chunk(logits: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.where(ids < VOCAB, finite(tl.load(logits + ids, ids < VOCAB, 0)), float("-inf"))


@triton.jit
def _summarize(
    logits: tl.tensor, stride: tl.tensor, counts: tl.tensor, peaks: tl.tensor, masses: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    wait()
    release()
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(counts + draw) >= 0:
        x = _load_chunk(logits + draw * stride, chunk * CHUNK + tl.arange(0, CHUNK), VOCAB)
        peak, summary = tl.max(x), draw * tl.num_programs(1) + chunk
        tl.store(peaks + summary, peak)
        tl.store(masses + summary, tl.sum(tl.exp(x - peak)))


@triton.jit
def _rank(
    logits: tl.tensor, stride: tl.tensor, counts: tl.tensor, peaks: tl.tensor, masses: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, CHUNK_LANES: tl.constexpr,
    tokens: tl.tensor, reports: tl.tensor,
) -> None:  # fmt: skip
    wait()
    release()
    draw = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + draw)
    if count >= 0:
        logits += draw * stride
        reports += draw * _REPORT_WORDS
        chunks = tl.arange(0, CHUNK_LANES)
        bests = tl.load(peaks + draw * CHUNKS + chunks, chunks < CHUNKS, float("-inf"))
        mass = tl.load(masses + draw * CHUNKS + chunks, chunks < CHUNKS, 0)
        top = tl.max(bests)
        log_mass = tl.log(tl.sum(mass * tl.exp(bests - top)))
        own = finite(tl.load(logits + tl.load(tokens + draw))) - top - log_mass
        tl.store(reports, own.to(tl.int32, bitcast=True))
        previous, token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
        for rank in range(count):  # by falling logit, and among equals by rising id
            best, chunk = tl.max(bests, 0, return_indices=True)
            ids = chunk * CHUNK + tl.arange(0, CHUNK)
            x = _load_chunk(logits, ids, VOCAB)
            after = tl.where(best < previous, -1, token)
            token = tl.min(tl.where((x == best) & (ids > after), ids, VOCAB))
            tl.store(reports + 1 + rank, (best - top - log_mass).to(tl.int32, bitcast=True))
            tl.store(reports + _FIRST_ID + rank, token)
            rest = tl.where((x < best) | ((x == best) & (ids > token)), x, float("-inf"))
            bests, previous = tl.where(chunks == chunk, tl.max(rest), bests), best
