"""The running sequences' state on the device, in one tensor so that one scatter updates it all."""

from itertools import chain

import numpy as np
import torch

from baton.engine.compute.transfer import staging
from baton.engine.plan import RowWrite, StepPlan
from baton.kernels.sampling_inputs import RULE_WORDS, encode_rules


class Rows:
    def __init__(
        self, rows: int, context_len: int, block_size: int, vocab_size: int, device: torch.device
    ) -> None:
        widths = (context_len + 1, -(-(context_len + 1) // block_size), RULE_WORDS)
        sizes = [rows * width + -(rows * width) % 4 for width in widths]  # 16-byte aligned
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        tables = [
            part[: rows * width].view(rows, width)
            for part, width in zip(self._words.split(sizes), widths, strict=True)
        ]
        self.tokens, self.blocks, self.rules = tables
        self._layout = [(int(table.storage_offset()), table.shape[1]) for table in tables]
        self._vocab_size = vocab_size
        # How many alternatives each row reports; -1 if it reports no logprobs.
        self.logprobs = np.full(rows, -1, np.int32)
        self.prompt_logprobs = np.zeros(rows, np.int32)

    def apply(self, plan: StepPlan) -> None:
        if not (plan.setups or plan.token_writes or plan.block_writes):
            return
        rule_writes = []
        for row, prompt_len, params in {setup.row: setup for setup in plan.setups}.values():
            asked = -1 if params.logprobs is None else params.logprobs
            self.logprobs[row] = min(asked, self._vocab_size)
            self.prompt_logprobs[row] = min(params.prompt_logprobs or 0, self._vocab_size)
            rule_writes.append(RowWrite(row, 0, encode_rules(params, prompt_len, self._vocab_size)))

        shifts, runs, total = [], [], 0
        all_writes = (plan.token_writes, plan.block_writes, rule_writes)
        for (offset, width), writes in zip(self._layout, all_writes, strict=True):
            for row, start, values in writes:
                if start + len(values) > width:  # it would land in another request's row
                    raise IndexError(f"row {row} holds {width} entries, not {start + len(values)}")
                shifts.append(offset + row * width + start - total)
                runs.append(values)
                total += len(values)
        if not total:
            return
        staged, words = staging(self._words.device, 3 * total)  # int64 places, then int32 values
        places = np.repeat(shifts, [len(run) for run in runs]) + np.arange(total)
        words[: 2 * total] = places.view(np.int32)
        words[2 * total :] = np.fromiter(chain.from_iterable(runs), np.int32, total)
        sent = staged.to(self._words.device, non_blocking=True)
        self._words.scatter_(0, sent[: 2 * total].view(torch.int64), sent[2 * total :])
