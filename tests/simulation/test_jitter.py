"""Tokens take an uneven time to reach their clients, and steps must leave room for that."""

from pathlib import Path
from random import Random

from baton.cluster.bench.outcome import Targets, summarize
from baton.cluster.bench.workload import parse_workload
from baton.cluster.plan.profile import read_profile
from baton.cluster.plan.replay import Pools, Replay
from baton.protocol.settings import Settings
from baton.simulation.network import Network

H100 = Path(__file__).parents[2] / "benchmarks" / "h100-qwen3-8b.json"
MIXED = "poisson rate=6 seconds=20 prompt=lognormal:2048:1:64:16384 output=lognormal:200:0.5:32:512"


def test_a_busy_worker_meets_the_gap_target_through_a_slow_hosts_jitter():
    random = Random(0)

    class Jittery(Network):
        def link_delays(self):
            return [random.expovariate(1 / 0.0007)]  # one gap in a hundred grows by over 2.7 ms

    replay = Replay(Pools(0, 1), read_profile(H100).hardware, Jittery(), Settings())
    outcomes = replay.run(parse_workload(MIXED.split()).traffic())
    assert summarize(outcomes, Targets.of(2, 0.015, None, 0.9)).good_share >= 0.9
