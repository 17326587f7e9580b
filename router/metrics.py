"""The router's metrics. Every label value comes from a fixed list, never from a client."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from baton.protocol.settings.worker import TargetSettings
from baton.router.errors import Fault
from baton.router.request import Cause

_WAITS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_GAPS_S = (0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)


class Histogram(Collector):
    """Takes no lock, so it is cheap enough to use for every token, from the loop only."""

    def __init__(self, name: str, about: str, bounds: Iterable[float]) -> None:
        self._name, self._about = name, about
        self._bounds = sorted(set(map(float, bounds)))
        self._counts = [0] * (len(self._bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[Metric]:
        edges = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(edges, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._about, buckets, self._sum)


class Metrics:
    def __init__(self, targets: TargetSettings) -> None:
        self.registry = CollectorRegistry()
        self.first_token = self._histogram(
            "first_token", "From arrival to a first token", (*_WAITS_S, targets.first_token_s)
        )
        self.gap = self._histogram(
            "token_gap", "Between the tokens of a choice", (*_GAPS_S, targets.gap_s)
        )
        self.duration = self._histogram("request", "From arrival to a complete reply", _WAITS_S)
        self.requests = self._counter(
            "requests", "Requests ended, refused ones too", outcome=["ok", *Fault]
        )
        self.good = self._counter("good_requests", "Complete replies that met both targets")
        self.tokens = self._counter(
            "tokens", "Tokens served; cached is part of prompt", kind=["prompt", "cached", "output"]
        )
        self.failovers = self._counter("failovers", "Jobs submitted again", cause=Cause)
        self.routes = self._counter(
            "routes", "Choices by where they were prefilled", route=["handoff", "local"]
        )
        target = Gauge("baton_target_seconds", "The targets", ["target"], registry=self.registry)
        target.labels("first_token").set(targets.first_token_s)
        target.labels("gap").set(targets.gap_s)

    def gauge(self, name: str, about: str) -> Gauge:
        return Gauge(f"baton_{name}", about, registry=self.registry)

    def _histogram(self, name: str, about: str, bounds: Iterable[float]) -> Histogram:
        histogram = Histogram(f"baton_{name}_seconds", about, bounds)
        self.registry.register(histogram)
        return histogram

    def _counter(self, name: str, about: str, **labels: Iterable[str]) -> Counter:
        counter = Counter(f"baton_{name}", about, labels, registry=self.registry)
        for values in labels.values():
            for value in values:
                counter.labels(value)  # a series that starts at 0 shows its first event as a rate
        return counter


class _Merged(Collector):
    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for text in self._texts:
            for family in text_string_to_metric_families(text):
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        return families.values()


def merge(texts: Iterable[str]) -> bytes:
    """Several processes' metrics as one page, on which a family may appear only once."""
    return generate_latest(_Merged(texts))
