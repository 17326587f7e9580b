"""What traffic asks of workers, by arithmetic alone. It tells the search what to simulate."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from baton.cluster.bench.outcome import Targets
from baton.cluster.bench.traffic import Traffic
from baton.engine.plan import Hardware, attended_pairs

_LEAD_IN_S = 15  # before a stretch, so that it starts with streams running
_CACHE_TURNS = 1.5  # earlier prompts of this many times the caches' size leave them as they were


@dataclass(frozen=True, slots=True)
class Stretch:
    """The arrivals from `first` up to `end`."""

    first: int
    end: int
    seconds: float


class Demand:
    def __init__(self, traffic: Traffic, hardware: Hardware) -> None:
        self.traffic = traffic
        costs, seen, rows = hardware.costs, set[int](), []
        for it in traffic.arrivals:
            known = next((i for i, part in enumerate(it.parts) if part not in seen), len(it.parts))
            seen.update(it.parts)
            cached = min(known * traffic.part_tokens, it.prompt_tokens - 1)
            fresh, context = it.prompt_tokens - cached, it.prompt_tokens + it.output_tokens // 2
            steps = it.output_tokens - 1
            rows.append(
                (
                    it.at_s,
                    it.prompt_tokens,
                    costs.seconds(fresh, 0, attended_pairs(cached, fresh)),
                    costs.seconds(1, context) if steps else 0,
                    steps * costs.seconds(hardware.rows, hardware.rows * context) / hardware.rows,
                )
            )
        # For each request at best: with an unlimited cache; alone on a worker; in a full batch.
        self._at_s, self._tokens, self._prefill_s, self._gap_s, self._decode_s = np.array(rows).T
        self._shares_prefixes = len(seen) < sum(len(it.parts) for it in traffic.arrivals)

    def peaks(self, window_s: float) -> list[Stretch]:
        """The stretches of that length with the most prefill and the most decode work."""
        at_s: NDArray[np.float64] = self._at_s
        if self.traffic.seconds <= window_s:
            return [Stretch(0, len(at_s), self.traffic.seconds)]
        firsts, ends = at_s.searchsorted(at_s), at_s.searchsorted(at_s + window_s)
        peaks = []
        for work_s in (self._prefill_s, self._decode_s):
            totals = np.concatenate([[0], work_s.cumsum()])
            busiest = np.argmax(totals[ends] - totals[firsts])
            peaks.append(Stretch(int(firsts[busiest]), int(ends[busiest]), window_s))
        one, other = sorted(peaks, key=lambda peak: peak.first)
        if other.first < one.end:
            return [Stretch(one.first, other.end, window_s + at_s[other.first] - at_s[one.first])]
        return peaks

    def busy_workers(self, stretch: Stretch) -> tuple[float, float]:
        """How many its prefill and its decode would keep busy. A closed loop sets no such need."""
        span, seconds = slice(stretch.first, stretch.end), stretch.seconds or np.inf
        return self._prefill_s[span].sum() / seconds, self._decode_s[span].sum() / seconds

    def ceilings(self, stretch: Stretch, targets: Targets) -> tuple[float, float, float]:
        """The most that any pools reach: for first tokens, for gaps, and for both."""
        span = slice(stretch.first, stretch.end)
        prompt = self._prefill_s[span] <= targets.first_token_s
        smooth = self._gap_s[span] <= min(targets.gap_s, targets.stall_s)
        return prompt.mean(), smooth.mean(), (prompt & smooth).mean()

    def leading_to(self, stretch: Stretch, cache_tokens: int) -> Traffic:
        """The stretch, after what it takes to warm the workers. The earliest part only prefills."""
        lead_in = int(np.searchsorted(self._at_s, self._at_s[stretch.first] - _LEAD_IN_S))
        behind = self._tokens[:lead_in][::-1].cumsum()
        warming = int(np.searchsorted(behind, _CACHE_TURNS * cache_tokens * self._shares_prefixes))
        arrivals = self.traffic.arrivals
        prompts = [replace(it, output_tokens=1) for it in arrivals[lead_in - warming : lead_in]]
        return replace(self.traffic, arrivals=prompts + arrivals[lead_in : stretch.end])
