"""The two lease machines, alone and joined by a network that loses, repeats and reorders."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from baton.kv_transfer import wire
from baton.kv_transfer.actions import BorrowingEnded, LendingEnded, Send, Settled, StartRead
from baton.kv_transfer.receive_leases import ReceiveLeases
from baton.kv_transfer.send_leases import SendLeases
from baton.protocol.settings.worker import LeaseSettings

TTL = 4.0
SETTINGS = LeaseSettings(ttl_s=TTL, wait_s=20)


class Actions(list):
    def take(self, kind):
        taken = [action for action in self if isinstance(action, kind)]
        self[:] = [action for action in self if not isinstance(action, kind)]
        return taken

    def sent(self, kind):
        return [send.message for send in self.take(Send) if isinstance(send.message, kind)]

    def outcomes(self):
        return {end.lease: end.outcome for end in self.take((LendingEnded, BorrowingEnded))}


@pytest.fixture
def out():
    return Actions()


@pytest.fixture
def lender(out):
    return SendLeases(out)


@pytest.fixture
def reader(out):
    return ReceiveLeases(out, SETTINGS, slice_blocks=lambda _: 2)


def test_a_renewed_lease_does_not_shield_expired_ones_opened_after_it(lender, out):
    for lease in (1, 2, 3):
        lender.open(lease, "d", TTL, now=lease / 10)
    for now in (2, 4, 6):
        lender.heartbeat("d", wire.Heartbeat([1], TTL), now - 0.5)
        lender.reap(now)
    assert out.outcomes() == {2: "reaped", 3: "reaped"}


@pytest.mark.parametrize("ttls", [(1, 60), (60, 1)])
def test_a_longer_lease_does_not_shield_a_shorter_one(lender, out, ttls):
    for now, ttl in enumerate(ttls):
        lender.open(ttl, "d", ttl, now)
    lender.reap(5)
    assert out.outcomes() == {1: "reaped"}


def test_a_lease_is_reaped_exactly_at_its_expiry(lender, out):
    lender.open(1, "d", TTL, now=1)
    lender.reap(1 + TTL - 1e-9)
    assert out.outcomes() == {}
    lender.reap(1 + TTL)
    assert out.outcomes() == {1: "reaped"}


def test_a_late_heartbeat_does_not_revive_a_lease(lender, out):
    lender.open(1, "d", TTL, now=0)
    lender.heartbeat("d", wire.Heartbeat([1], TTL), now=TTL)
    assert out.outcomes() == {1: "reaped"}


@pytest.mark.parametrize(
    ("peer", "release", "now", "held"),
    [
        ("d", wire.Release(1, 0), 1, True),
        ("d", wire.Release(1, 0), TTL, False),
        ("d", wire.Release(2, 0), 1, False),
        ("d", wire.Release(1, 7), 1, False),
        ("stranger", wire.Release(1, 0), 1, False),
    ],
)
def test_only_the_readers_own_unbroken_lease_is_confirmed(lender, out, peer, release, now, held):
    lender.open(1, "d", TTL, now=0)
    lender.offer(1, [5], complete=True)
    lender.release(peer, release, now)
    assert {verdict.held for verdict in out.sent(wire.Verdict)} == {held}


def test_one_heartbeat_a_peer_renews_all_its_leases_queued_ones_too(reader, out):
    for lease, peer in enumerate("ppq"):
        reader.expect(lease, peer, now=0)
    reader.tick(0)
    beats = [Send("p", wire.Heartbeat([0, 1], TTL)), Send("q", wire.Heartbeat([2], TTL))]
    assert out.take(Send) == beats


def test_a_reader_gives_up_a_lease_that_waited_too_long(reader, out):
    reader.expect(1, "p", now=0)
    reader.tick(SETTINGS.wait_s)
    assert out.outcomes() == {1: "timed_out"}
    assert out.sent(wire.Decline) == [wire.Decline(1)]


def test_blocks_are_read_by_position_in_slices_as_they_are_offered(reader, out):
    reader.offered("p", wire.Offer(1, 0, [10, 11], False), now=0)  # before its submission
    reader.expect(1, "p", now=0)
    reader.read_into(1, 1, [21, 22, 23, 24], now=0)
    reader.offered("p", wire.Offer(1, 0, [10, 11, 12, 13, 14], True), now=0)
    reader.offered("p", wire.Offer(1, 0, [10], False), now=0)
    reads = []
    while started := out.take(StartRead):
        assert not out.sent(wire.Release)
        reads += [(read.sources, read.targets) for read in started]
        reader.read_ended(1, True, now=0)
    assert reads == [([11], [21]), ([12, 13], [22, 23]), ([14], [24])]
    assert out.sent(wire.Release) == [wire.Release(1, 0)]


def test_a_timeout_does_not_settle_a_lease_whose_read_is_in_flight(reader, out):
    reader.expect(1, "p", now=0)
    reader.offered("p", wire.Offer(1, 0, [10], True), now=0)
    reader.read_into(1, 0, [20], now=0)
    reader.tick(100)
    assert out.outcomes() == {1: "timed_out"}
    assert not out.take(Settled)
    reader.read_ended(1, True, now=200)
    assert out.take(Settled) == [Settled(1)]


class BothPeers(RuleBasedStateMachine):
    """One lease. The lender reuses its blocks the moment that the lease ends."""

    def __init__(self):
        super().__init__()
        self.out, self.now = Actions(), 0.0
        self.lender, self.reader = (
            SendLeases(self.out),
            ReceiveLeases(self.out, SETTINGS, lambda _: 1),
        )
        self.wire, self.reading, self.reused, self.spoiled, self.settled = [], 0, False, False, 0
        self.reader.expect(1, "p", self.now)
        self.lend()
        self.deliver(self.wire[0])
        self.reader.read_into(1, 0, [20, 21], self.now)
        self.route()

    def lend(self):
        self.lender.open(1, "d", TTL, self.now)
        self.lender.offer(1, [10, 11], complete=True)
        self.route()

    def route(self):
        self.wire += [send.message for send in self.out.take(Send)]
        self.reading += len(self.out.take(StartRead))
        self.reused |= bool(self.out.take(LendingEnded))
        for end in self.out.take(BorrowingEnded):
            assert not end.confirmed or (end.blocks_read == 2 and not self.spoiled)
        for _ in self.out.take(Settled):
            self.settled += 1
            assert not self.reading

    def deliver(self, message):
        match message:
            case wire.Offer():
                self.reader.offered("p", message, self.now)
            case wire.Verdict():
                self.reader.answered("p", message.lease, message.held)
            case wire.Heartbeat():
                self.lender.heartbeat("d", message, self.now)
            case wire.Release():
                self.lender.release("d", message, self.now)
            case wire.Decline():
                self.lender.declined("d", message.lease, self.now)
        self.route()

    @rule(back=st.integers(1, 3))
    def deliver_any_recent_message_again(self, back):
        self.deliver(self.wire[-back:][0])

    @precondition(lambda self: self.reading)
    @rule()
    def finish_read(self):
        self.reading -= 1
        self.spoiled |= self.reused
        self.reader.read_ended(1, True, self.now)
        self.route()

    @rule(seconds=st.sampled_from([1, 3]), reader_runs=st.booleans())
    def wait(self, seconds, reader_runs):
        self.now += seconds
        self.lender.reap(self.now)
        if reader_runs:
            self.reader.tick(self.now)
        self.route()

    @precondition(lambda self: not self.lender)
    @rule()
    def reopen_for_a_repeated_request(self):
        self.lend()

    def teardown(self):
        self.now += 100
        self.lender.reap(self.now)
        self.reader.tick(self.now)
        self.route()
        if self.reading:
            self.finish_read()
        assert (len(self.lender), len(self.reader), self.settled) == (0, 0, 1)


TestBothPeers = BothPeers.TestCase
