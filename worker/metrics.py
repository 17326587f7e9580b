"""A worker's metrics. They are read from its counters when scraped, so a step pays nothing."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.engine.tally import Tally
from baton.kv_transfer import receive_leases, send_leases
from baton.protocol.messages import BlockCounts, Load, WorkerState

_TIERS = ("device", "host", "peer")


@dataclass(frozen=True, slots=True)
class Reading:
    load: Load
    tally: Tally
    host_blocks: BlockCounts
    refusals: int


class WorkerMetrics(Collector):
    def __init__(self, name: str, read: Callable[[], Reading]) -> None:
        self._name = name
        self._read = read

    def collect(self) -> Iterator[Metric]:
        reading = self._read()
        labels = {"worker": self._name, "role": "+".join(reading.load.roles)}
        tables = ((CounterMetricFamily, _counters(reading)), (GaugeMetricFamily, _gauges(reading)))
        for kind, table in tables:
            for name, description, value in table:
                name, _, label = name.partition(":")
                names = [*labels, label] if label else list(labels)
                family = kind(f"baton_{name}", description, labels=names)
                if isinstance(value, Mapping):
                    for key, number in value.items():
                        family.add_metric([*labels.values(), key], number)
                else:
                    family.add_metric(list(labels.values()), value)
                yield family


# A name, with the label of its values after a colon if it has several; a description; the values.
_Table = list[tuple[str, str, float | Mapping[str, float]]]


def _counters(reading: Reading) -> _Table:
    tally = reading.tally
    lent = {s.value: tally.lent[s] for s in send_leases.State if s not in send_leases.TRANSITIONS}
    borrowed = {
        s.value: tally.borrowed[s]
        for s in receive_leases.State
        if s not in receive_leases.TRANSITIONS
    }
    hits = {tier: tally.prefix_hit_tokens[tier] for tier in _TIERS}
    return [
        ("worker_steps", "Steps run.", tally.steps),
        ("worker_step_seconds", "Time that steps kept the device busy.", tally.step_s),
        ("worker_prefill_tokens", "Prompt tokens computed.", tally.prefill_tokens),
        ("worker_generated_tokens", "Tokens generated.", tally.generated_tokens),
        ("preemptions", "Streams sent back to prefill for want of blocks.", tally.preemptions),
        (
            "prefix_query_tokens",
            "Prompt tokens looked up in the caches.",
            tally.prefix_query_tokens,
        ),
        ("prefix_hit_tokens:tier", "Prompt tokens found in a cache.", hits),
        ("kv_offloaded_blocks", "Blocks copied to the host tier.", tally.offloaded_blocks),
        ("kv_transfers", "Leases under which this worker read KV.", tally.transfers),
        ("kv_transfer_bytes", "KV read from other workers.", tally.transfer_bytes),
        ("kv_transfer_seconds", "Time spent in those reads.", tally.transfer_s),
        ("leases_lent:outcome", "Leases that ended at the lender.", lent),
        ("leases_borrowed:outcome", "Leases that ended at the reader.", borrowed),
        ("leases_reaped", "Leases that expired at the lender.", lent[send_leases.State.REAPED]),
        ("lease_confirmations_refused", "Lenders' answers of no.", reading.refusals),
        ("speculation_drafted_tokens", "Tokens guessed ahead.", tally.drafted_tokens),
        ("speculation_accepted_tokens", "Guesses that were right.", tally.accepted_tokens),
    ]


def _gauges(reading: Reading) -> _Table:
    load = reading.load
    states = {state.value: float(load.state is state) for state in WorkerState}
    jobs = {"prefill": load.prefill_jobs, "decode": load.decode_jobs}
    slowest = min(load.link_bytes_per_s.values(), default=None)
    table: _Table = [
        ("worker_state:state", "1 for the state that the worker is in.", states),
        ("worker_jobs:phase", "Requests on the worker, queued ones included.", jobs),
        ("prefill_backlog_tokens", "Prompt tokens yet to compute.", load.prefill_backlog_tokens),
        ("kv_blocks:state", "KV blocks on the device.", _by_state(load.blocks)),
        ("kv_host_blocks:state", "KV blocks in the host tier.", _by_state(reading.host_blocks)),
        ("leases_open", "Leases open, on either side.", load.leases),
    ]
    if slowest is not None:
        table.append(("kv_link_bytes_per_second", "The slowest link from a peer.", slowest))
    return table


def _by_state(counts: BlockCounts) -> dict[str, float]:
    return {state: getattr(counts, state) for state in ("free", "cached", "in_use", "leased")}
