"""Prefix reuse and first-token times on a Mooncake trace, against round-robin or a real cluster.

python -m benchmarks.trace_reuse TRACE [--decode N] [--speed X]...
python -m benchmarks.trace_reuse TRACE --address HOST:GRPC_PORT [--shrink N] [--seconds S]
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import uvloop
from msgspec import structs

from baton.cluster.bench.driver import Driver
from baton.cluster.bench.endpoints import open_grpc
from baton.cluster.bench.outcome import Summary, Targets, summarize
from baton.cluster.bench.report import print_table, progress_bar
from baton.cluster.bench.traffic import Traffic
from baton.cluster.bench.workload import Trace
from baton.cluster.plan.profile import Profile, fetch_profile, read_profile
from baton.cluster.plan.replay import Pools, Replay, with_block_size
from baton.cluster.remote import Remote
from baton.protocol.settings import Settings
from baton.router.placement import Placement, RoundRobin
from baton.simulation.network import Network

PROFILE = Path(__file__).with_name("h100-qwen3-8b.json")
# For shrunken prompts, which a decode worker would otherwise keep and no worker would fetch.
SMALL_ROUTING = {"disaggregate": "always", "fetch_tokens": 8}
TARGETS = Targets.of(2, 0.015, None, 0.9)
PREFILL_WORKERS, DEVICE_TOKENS, HOST_TOKENS = 8, 400_000, 1_000_000
LINK_BYTES_PER_S = 25e9  # 200 Gb/s RDMA between hosts
SMALL_VOCAB_SIZE = 500


def simulate(
    traffic: Traffic,
    pools: Pools,
    profile: Profile,
    settings: Settings,
    placement: Placement | None = None,
) -> Summary:
    network = Network(kv_bytes_per_s=profile.link_bytes_per_s or LINK_BYTES_PER_S)
    replay = Replay(pools, profile.hardware, network, settings, placement)
    with progress_bar("simulating", len(traffic.arrivals)) as advance:
        return summarize(replay.run(traffic, advance), TARGETS)


def against_round_robin(args: argparse.Namespace) -> dict[str, Summary]:
    measured = read_profile(args.profile)
    size = measured.hardware.block_size
    hardware = replace(
        measured.hardware,
        blocks=DEVICE_TOKENS // size,
        host_blocks=HOST_TOKENS // size,
        context_len=DEVICE_TOKENS,  # so that no request of the trace is refused
    )
    hardware = with_block_size(hardware, args.block_size)
    profile = structs.replace(measured, hardware=hardware, link_bytes_per_s=LINK_BYTES_PER_S)
    pools, rows = Pools(PREFILL_WORKERS, args.decode), {}
    for speed in args.speed or (1, 2, 4):
        traffic = Trace(path=args.trace, speed=speed, seconds=args.seconds).traffic()
        if not args.decode:
            prompts = [replace(arrival, output_tokens=1) for arrival in traffic.arrivals]
            traffic = replace(traffic, arrivals=prompts)
        rows[f"{speed:g}x, Baton"] = simulate(traffic, pools, profile, Settings())
        rows[f"{speed:g}x, round-robin"] = simulate(
            traffic, pools, profile, Settings(), RoundRobin()
        )
    return rows


def against_cluster(args: argparse.Namespace) -> dict[str, Summary]:
    """Replay on a cluster that has empty caches and `SMALL_ROUTING`, and simulate it."""
    speed = args.speed[0] if args.speed else 1
    traffic = Trace(
        path=args.trace, speed=speed, seconds=args.seconds, shrink=args.shrink
    ).traffic()

    async def replay() -> Summary:
        async with open_grpc(args.address, None, None) as endpoint:
            with progress_bar("replaying", len(traffic.arrivals)) as advance:
                outcomes = await Driver(endpoint, SMALL_VOCAB_SIZE, 600).run(traffic, advance)
        return summarize(outcomes, TARGETS)

    real, remote = uvloop.run(replay()), Remote(args.address, None)
    roles = Counter(row.role for row in remote.status().workers)
    pools, profile = Pools(roles["prefill"], roles["decode"]), fetch_profile(remote)
    settings = Settings(routing=SMALL_ROUTING)
    return {
        "real": real,
        "simulated": simulate(traffic, pools, profile, settings),
        "simulated round-robin": simulate(traffic, pools, profile, settings, RoundRobin()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--speed", type=float, action="append", help="times the trace's own")
    parser.add_argument("--seconds", type=float, help="of the trace, from its start")
    parser.add_argument("--profile", type=Path, default=PROFILE)
    parser.add_argument("--decode", type=int, default=0, help="with none, only prompts are run")
    parser.add_argument("--block-size", type=int, default=512)
    parser.add_argument("--address")
    parser.add_argument("--shrink", type=int, default=32)
    args = parser.parse_args()
    rows = against_cluster(args) if args.address else against_round_robin(args)
    print_table("run", rows)


if __name__ == "__main__":
    main()
