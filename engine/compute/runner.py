"""Runs step plans on one model.

A step is two *passes*: the layers over its tokens, then the output layer and the sampler over its
draws. A pass reads and writes fixed buffers and takes only a size, so a CUDA graph can stand in for
it. The layers have a leaner pass for steps of streams alone. Nothing here waits for the device but
`result`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.compute.passes import Pass, draw_sizes, token_sizes
from baton.engine.compute.rows import Rows
from baton.engine.compute.transfer import Moment, download, staging, upload
from baton.engine.models.transformer import Transformer
from baton.engine.plan import Segment, StepPlan, StepResult, TokenMask
from baton.kernels import device as kernel_device
from baton.kernels.batch import expand
from baton.kernels.sampling import make_sampler
from baton.kernels.sampling_inputs import REPORT_WORDS, Action, Draws
from baton.protocol.job import MAX_TOP_LOGPROBS, TokenLogprobs

Ints = NDArray[np.int32]

# The fields of the table of draws. A source is the index of a token in the step.
_SOURCE, _ACTION, _ROW, _POSITION, _MASK_SLOT, _ALTERNATIVES = range(6)
_NO_DRAW = np.array([0, Action.SKIP, 0, 0, -1, -1], np.int32)[:, None]
_SCORED_AT_ONCE = 128  # bounds the logits that prompt logprobs hold in memory


@dataclass(frozen=True, slots=True)
class Capacity:
    rows: int
    context_len: int
    block_size: int
    tokens: int  # in a step
    samples: int  # in a step


class ModelRunner:
    def __init__(self, model: Transformer, capacity: Capacity, kv_dtype: torch.dtype) -> None:
        self.model, self.capacity = model, capacity
        device = self._device = model.device
        self.cache = model.empty_block(capacity.block_size, kv_dtype)  # until `use_pool`
        self.block_bytes = self.cache.nbytes
        padded = kernel_device.uses_triton(self.cache)
        draws = -(-max(capacity.samples, _SCORED_AT_ONCE) // 16) * 16
        self.layers = Pass(self._run_layers, token_sizes(capacity.tokens), padded)
        only_streams = partial(self._run_layers, streams_only=True)
        self.streams = Pass(only_streams, token_sizes(capacity.rows), padded)
        self.head = Pass(self._run_head, draw_sizes(draws), padded)
        self._rows = Rows(
            capacity.rows, capacity.context_len, capacity.block_size, model.vocab_size, device
        )
        self._sampler = make_sampler(model.vocab_size, device)

        ints = partial(torch.zeros, dtype=torch.int32, device=device)
        self._split = len(_NO_DRAW) * draws
        self._inputs = ints(self._split + 4 * capacity.rows)  # one upload fills both tables
        self._draws = self._inputs[: self._split].view(-1, draws)
        self._segments = self._inputs[self._split :].view(-1, 4)
        self._masks = ints(capacity.samples, -(-model.vocab_size // 32))
        self._hidden = ints(self.layers.sizes[-1], model.architecture.hidden, dtype=model.dtype)
        self._tokens, self._reports = ints(draws), ints(draws, REPORT_WORDS)
        self._blank = np.zeros(len(self._inputs), np.int32)
        self._blank[: self._split] = _NO_DRAW.repeat(draws)
        upload(self._blank, self._inputs)
        self._launched: _Launched | None = None

    def use_pool(self, pool: Tensor) -> None:
        """Keep KV in `pool`, which is [blocks, block_bytes] uint8. Do this before any capture."""
        self.cache = pool.view(self.cache.dtype).view(-1, *self.cache.shape[1:])

    def forward(self, plan: StepPlan) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # it is a property of the calling thread
        start = Moment(self._device)
        self._rows.apply(plan)
        staged, words = staging(self._device, len(self._blank))
        words[:] = self._blank
        segments = np.fromiter(chain.from_iterable(plan.segments), np.int32).reshape(-1, 4)
        words[self._split :][: segments.size] = segments.ravel()
        ends = segments[:, 2].cumsum()
        draws = words[: self._split].reshape(len(_NO_DRAW), -1)
        samples = self._list_samples(segments, ends, draws)
        self._inputs.copy_(staged, non_blocking=True)
        (self.streams if segments[:, 2].max() == 1 else self.layers)(int(ends[-1]))
        scored = {
            index: self._list_scores(plan.segments[index], ends[index], count)
            for index, count in plan.scored.items()
        }
        self._launched = _Launched(start, draws[:, :samples], scored)

    def sample(self, masks: Mapping[int, TokenMask]) -> "_Pending":
        if self._launched is None:
            raise RuntimeError("sample must follow forward")
        step, self._launched = self._launched, None
        draws = step.draws
        if masks:
            staged, words = staging(self._device, len(masks), self._masks.shape[1])
            np.stack(list(masks.values()), out=words)
            self._masks[: len(masks)].copy_(staged, non_blocking=True)
            draws = draws.copy()  # the original may be on its way to the device
            draws[_MASK_SLOT, list(masks)] = range(len(masks))
            self._upload_draws(draws)
        tokens = reports = None
        if count := draws.shape[1]:
            self.head(count)
            tokens, reports = download(self._tokens[:count]), self._download_reports(draws)
        scores: dict[int, list[_Reports | None]] = {index: [] for index in step.scored}
        for index, scored in step.scored.items():
            for first in range(0, scored.shape[1], _SCORED_AT_ONCE):
                part = scored[:, first : first + _SCORED_AT_ONCE]
                self._upload_draws(part)
                self.head(part.shape[1])
                scores[index].append(self._download_reports(part))
        return _Pending(step.start, Moment(self._device), tokens, reports, scores)

    def rehearse(self) -> None:
        """Meet every kernel that a step of any size can launch. Call it before any step."""
        for size in self.layers.distinct_sizes():
            self._run_layers(size, brief=True)
        for size in self.streams.distinct_sizes():
            self._run_layers(size, streams_only=True, brief=True)
        for size in self.head.sizes:
            self._run_head(size)

    def _list_samples(self, segments: Ints, ends: Ints, draws: Ints) -> int:
        rows, starts, counts, samples = segments.T
        owners = np.arange(len(segments)).repeat(samples)
        total = len(owners)
        to_last = samples.cumsum()[owners] - np.arange(1, total + 1)  # 0 for a segment's last
        draws[_SOURCE, :total] = ends[owners] - 1 - to_last
        draws[_ACTION, :total] = Action.SAMPLE.value + (to_last == 0)
        draws[_ROW, :total] = rows = rows[owners]
        draws[_POSITION, :total] = (starts + counts)[owners] - to_last
        draws[_ALTERNATIVES, :total] = self._rows.logprobs[rows]
        return total

    def _list_scores(self, segment: Segment, end: int, count: int) -> Ints:
        draws = _NO_DRAW.repeat(count, 1)
        draws[_SOURCE] = end - segment.count + np.arange(count)
        draws[_POSITION] = segment.start + 1 + np.arange(count)
        draws[_ACTION], draws[_ROW] = Action.READ, segment.row
        draws[_ALTERNATIVES] = self._rows.prompt_logprobs[segment.row]
        return draws

    def _upload_draws(self, draws: Ints) -> None:
        table = _NO_DRAW.repeat(self._draws.shape[1], 1)
        table[:, : draws.shape[1]] = draws
        upload(table, self._draws)

    def _download_reports(self, draws: Ints) -> "_Reports | None":
        counts = draws[_ALTERNATIVES].tolist()
        return (
            _Reports(counts, download(self._reports[: len(counts)])) if max(counts) >= 0 else None
        )

    def _run_layers(self, size: int, *, streams_only: bool = False, brief: bool = False) -> None:
        batch = expand(self._segments[:size], self._rows.tokens, size, streams_only)
        self.model.forward(batch, self.cache, self._rows.blocks, self._hidden[:size], brief=brief)

    def _run_head(self, size: int) -> None:
        sources, actions, rows, positions, mask_slots, alternatives = self._draws[:, :size]
        logits = self.model.logits(self._hidden.index_select(0, sources))
        draws = Draws(
            actions, rows, positions, mask_slots, self._masks, self._rows.rules, self._rows.tokens
        )
        self._sampler.choose(logits, draws, self._tokens[:size])
        self._sampler.report(logits, self._tokens[:size], alternatives, self._reports[:size])


@dataclass(frozen=True, slots=True)
class _Launched:
    start: Moment
    draws: Ints
    scored: dict[int, Ints]


@dataclass(frozen=True, slots=True)
class _Reports:
    counts: list[int]
    words: Tensor

    def read(self) -> dict[int, TokenLogprobs]:
        words, most = self.words.numpy(), max(self.counts)
        logprobs = words[:, : 1 + most].view(np.float32).tolist()
        ids = words[:, 1 + MAX_TOP_LOGPROBS :][:, :most].tolist()
        return {
            draw: TokenLogprobs(logprobs[draw][0], ids[draw][:count], logprobs[draw][1 : 1 + count])
            for draw, count in enumerate(self.counts)
            if count >= 0
        }


@dataclass(frozen=True, slots=True)
class _Pending:
    start: Moment
    end: Moment
    tokens: Tensor | None
    reports: _Reports | None
    scores: dict[int, list[_Reports | None]]

    def result(self) -> StepResult:
        device_s = self.end.wait_since(self.start)
        return StepResult(
            tokens=[] if self.tokens is None else self.tokens.tolist(),
            logprobs=self.reports.read() if self.reports else {},
            scores={
                index: [score for part in parts if part for score in part.read().values()]
                for index, parts in self.scores.items()
            },
            device_s=device_s,
        )
