import pytest

from baton.engine.block_pool import BlockPool
from baton.kv_transfer import receive_leases
from baton.kv_transfer.actions import Settled
from baton.kv_transfer.receive_leases import Cause, ReceiveLeases, State
from baton.kv_transfer.send_leases import SendLeases
from tests.simulation.chaos import Violation, sweep

SEEDS = range(300)


def test_no_fault_gives_a_wrong_token_a_leak_or_a_stuck_request():
    seen = sweep(SEEDS)
    exercised = [
        *(f"borrowed {state}" for state in State if state not in receive_leases.TRANSITIONS),
        *(f"lent {outcome}" for outcome in ("confirmed", "reaped", "revoked", "declined")),
        *(f"failover {cause}" for cause in ("lost", "silent", "draining", "handoff")),
        *("device hit", "host hit", "peer hit", "preempted", "accepted"),
    ]
    assert [name for name in exercised if seen[name] < 20] == []


def test_a_seed_always_gives_the_same_run():
    assert sweep(range(10)) == sweep(range(10))


def test_it_catches_a_reaper_that_stops_at_the_first_live_lease(monkeypatch):
    def reap(self, now):
        for lease_id, lease in list(self._leases.items()):
            if self._held(lease_id, lease.peer, now):
                break

    monkeypatch.setattr(SendLeases, "reap", reap)
    with pytest.raises(Violation, match="kept an expired lease"):
        sweep(SEEDS)


def test_it_catches_a_reader_that_skips_the_confirmation(monkeypatch):
    monkeypatch.setitem(receive_leases.TRANSITIONS[State.READING], Cause.LAST_READ, State.CONFIRMED)
    with pytest.raises(Violation, match="wrong token"):
        sweep(SEEDS)


def test_it_catches_a_destination_freed_on_a_timeout(monkeypatch):
    apply, read_ended = ReceiveLeases._apply, ReceiveLeases.read_ended

    def apply_and_free(self, lease_id, cause):
        moved = apply(self, lease_id, cause)
        if cause is Cause.TIMEOUT and self._reads.pop(lease_id, None):
            self._actions.append(Settled(lease_id))
        return moved

    def ignore_if_freed(self, lease_id, ok, now):
        if lease_id in self._reads:
            read_ended(self, lease_id, ok, now)

    monkeypatch.setattr(ReceiveLeases, "_apply", apply_and_free)
    monkeypatch.setattr(ReceiveLeases, "read_ended", ignore_if_freed)
    with pytest.raises(Violation, match="wrong token"):
        sweep(SEEDS)


def test_it_catches_a_copy_to_the_host_whose_source_was_evicted(monkeypatch):
    monkeypatch.setattr(BlockPool, "evictions", lambda self, block: 0)
    with pytest.raises(Violation, match="wrong token"):
        sweep(SEEDS)
