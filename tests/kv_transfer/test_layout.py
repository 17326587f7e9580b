import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from baton.engine.plan import KvRegion
from baton.kv_transfer.actions import StartRead
from baton.kv_transfer.layout import copies

BLOCKS, HEAD_BYTES = 4, 2
DEGREES = st.sampled_from([1, 2, 4])


def tier(heads, ranks, address):
    each = max(1, heads // ranks)
    size = each * HEAD_BYTES
    return [
        KvRegion(address + rank * BLOCKS * size, BLOCKS, size, None, rank * heads // ranks, each)
        for rank in range(ranks)
    ]


def cells(memory, region):
    pool = memory[region.address :][: BLOCKS * region.block_bytes]
    return pool.reshape(BLOCKS, region.heads, HEAD_BYTES)


@given(
    DEGREES, DEGREES, DEGREES, st.permutations(range(2 * BLOCKS)), st.permutations(range(BLOCKS))
)
def test_each_rank_reads_its_own_heads_exactly_once(
    heads, their_ranks, our_ranks, sources, targets
):
    theirs, ours = [tier(heads, their_ranks, at) for at in (0, 100)], tier(heads, our_ranks, 200)
    memory = np.zeros(300, int)
    for first, regions in zip((0, BLOCKS), theirs, strict=True):
        for region in regions:
            blocks, own = np.ogrid[first : first + BLOCKS, : region.heads]
            cells(memory, region)[:] = (10 * blocks + region.first_head + own)[..., None]
    for copy in copies(theirs, ours, StartRead(1, "p", sources[:BLOCKS], targets)):
        for (source, size, _), (target, same_size, _) in zip(
            copy.sources, copy.targets, strict=True
        ):
            memory[target : target + same_size] += memory[source : source + size]
    for region in ours:
        for source, target in zip(sources, targets, strict=False):
            expected = [
                [10 * source + region.first_head + h] * HEAD_BYTES for h in range(region.heads)
            ]
            assert cells(memory, region)[target].tolist() == expected


def test_adjacent_blocks_between_equal_degrees_are_one_span_a_rank():
    read = StartRead(1, "p", [0, 1, 2], [1, 2, 3])
    assert [len(copy.sources) for copy in copies([tier(4, 2, 0)], tier(4, 2, 100), read)] == [1, 1]
