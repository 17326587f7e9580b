"""Turns a read of blocks into spans of memory, between workers whose ranks may split heads apart.

Each of our ranks gets just its own heads, from one of the peer's ranks even if several hold them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from baton.engine.block_pool import block_runs
from baton.engine.plan import KvRegion
from baton.kv_transfer.actions import StartRead

Tier = list[KvRegion]  # a region for each rank. Block numbers run on from one tier to the next.
Span = tuple[int, int, int]  # address, bytes, device index


@dataclass(frozen=True, slots=True)
class Copy:
    source: KvRegion
    target: KvRegion
    sources: list[Span]
    targets: list[Span]


def copies(theirs: list[Tier], ours: Tier, read: StartRead) -> Iterator[Copy]:
    first = 0
    for tier in theirs:
        pairs = [
            (source - first, target)
            for source, target in zip(read.sources, read.targets, strict=True)
            if first <= source < first + tier[0].blocks
        ]
        first += tier[0].blocks
        for rank, target in enumerate(ours if pairs else []):
            head = target.first_head
            while head < _end(target):
                holders = [region for region in tier if region.first_head <= head < _end(region)]
                source = holders[rank % len(holders)]
                heads = range(head, min(_end(source), _end(target)))
                yield _copy(source, target, heads, pairs)
                head = heads.stop


def _copy(source: KvRegion, target: KvRegion, heads: range, pairs: list[tuple[int, int]]) -> Copy:
    whole = len(heads) == source.heads == target.heads  # only then do adjacent blocks join up
    runs = block_runs(pairs) if whole else [(block, to, 1) for block, to in pairs]
    sources = [_span(source, heads, block, count) for block, _, count in runs]
    targets = [_span(target, heads, block, count) for _, block, count in runs]
    return Copy(source, target, sources, targets)


def _span(region: KvRegion, heads: range, block: int, count: int) -> Span:
    head_bytes = region.block_bytes // region.heads
    offset = block * region.block_bytes + (heads.start - region.first_head) * head_bytes
    return region.address + offset, count * len(heads) * head_bytes, region.gpu or 0


def _end(region: KvRegion) -> int:
    return region.first_head + region.heads
