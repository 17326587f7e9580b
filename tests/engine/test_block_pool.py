from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.engine.block_pool import BlockPool, block_runs
from baton.protocol.messages import BlockCounts

TOTAL = 8
NAMES = st.sampled_from([b"a", b"b", b"c", b"d", b"e"])


class AgainstLists(RuleBasedStateMachine):
    """The pool beside a slow account of who holds what, and of the order blocks were let go."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(TOTAL)
        self.held, self.leased, self.recency, self.names = [], [], [], {}

    def holders(self):
        return Counter(block for blocks in self.held + self.leased for block in blocks)

    def cached(self):
        return [
            block for block in self.recency if block in self.names and not self.holders()[block]
        ]

    def let_go(self, blocks):
        self.recency = [block for block in self.recency if block not in blocks] + blocks[::-1]

    @rule(count=st.integers(1, 4))
    def allocate(self, count):
        free = sorted(set(range(TOTAL)) - set(self.holders()) - set(self.names))
        expected = (free + self.cached())[:count]
        if len(expected) < count:
            with pytest.raises(RuntimeError):
                self.pool.allocate(count)
            return
        assert self.pool.allocate(count) == sorted(expected)
        self.held.append(expected)
        self.names = {block: name for block, name in self.names.items() if block not in expected}

    @precondition(lambda self: self.held)
    @rule(data=st.data(), name=NAMES)
    def publish(self, data, name):
        block = data.draw(st.sampled_from([block for blocks in self.held for block in blocks]))
        if block not in self.names:
            self.pool.publish(block, name)
            if name not in self.names.values():
                self.names[block] = name

    @rule(names=st.lists(NAMES, unique=True))
    def reuse(self, names):
        by_name, blocks = {name: block for block, name in self.names.items()}, []
        while len(blocks) < len(names) and names[len(blocks)] in by_name:
            blocks.append(by_name[names[len(blocks)]])
        assert self.pool.match(names) == blocks
        assert self.pool.unheld(blocks) == len(set(blocks) - set(self.holders()))
        if blocks:
            self.pool.hold(blocks)
            self.held.append(blocks)

    @precondition(lambda self: self.held)
    @rule(data=st.data(), lease=st.booleans())
    def lease_or_release(self, data, lease):
        blocks = data.draw(st.sampled_from(self.held))
        if lease:
            self.pool.lease(blocks)
            self.leased.append(blocks)
        else:
            self.held.remove(blocks)
            self.pool.release(blocks)
            self.let_go(blocks)

    @precondition(lambda self: self.leased)
    @rule()
    def unlease(self):
        self.pool.unlease(blocks := self.leased.pop(0))
        self.let_go(blocks)

    @rule(reserve=st.integers(0, TOTAL))
    def cool(self, reserve):
        soonest_evicted = self.cached()[: max(0, reserve - self.pool.counts().free)]
        assert set(self.pool.cool(reserve)) <= {(b, self.names[b]) for b in soonest_evicted}

    @invariant()
    def every_block_is_in_one_state(self):
        leased = len({block for blocks in self.leased for block in blocks})
        held, cached = len(self.holders()), len(self.cached())
        free = TOTAL - held - cached
        assert self.pool.counts() == BlockCounts(TOTAL, free, cached, held - leased, leased)


TestAgainstLists = AgainstLists.TestCase


def test_releasing_a_block_twice_is_an_error():
    pool = BlockPool(2)
    pool.release(blocks := pool.allocate(1))
    with pytest.raises(RuntimeError, match="no holder"):
        pool.release(blocks)


@given(st.permutations(range(12)), st.integers(0, 12))
def test_runs_cover_exactly_the_pairs(targets, count):
    pairs = list(enumerate(targets))[:count]
    assert [(s + i, t + i) for s, t, n in block_runs(pairs) for i in range(n)] == pairs


def test_blocks_adjacent_on_both_sides_are_one_run():
    assert block_runs([(5, 2), (4, 1), (6, 3), (7, 9)]) == [(4, 1, 3), (7, 9, 1)]
