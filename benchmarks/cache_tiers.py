"""Times a long prefix from each cache tier, and what offloading costs running streams.

python -m benchmarks.cache_tiers [--address HOST:GRPC_PORT] [--url URL] [--prefix TOKENS]

It needs a cluster that has served nothing yet: one prefill and one decode worker, with
routing.disaggregate=always, pools of 4.3 prefixes and host tiers of 5.5. For Qwen3-8B on one GPU:

clusterctl serve --set placement.share_gpu=false --set routing.disaggregate=always \\
    --set kv.blocks=1100 --set kv.host_bytes=13300000000

It stops if the workers' counters show that a prefix came from another tier than was meant.
"""

import argparse
import asyncio
import json
import random
from collections import Counter
from statistics import fmean, median
from urllib.request import ProxyHandler, build_opener

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from baton.cluster.bench.endpoints import Endpoint, open_grpc
from baton.cluster.bench.outcome import Outcome
from baton.cluster.bench.traffic import Arrival
from baton.cluster.plan.profile import fetch_profile
from baton.cluster.remote import Remote
from baton.engine.plan import Hardware

SAMPLES = 3
STREAMS = 32
NEW_TOKENS = 16  # after the prefix, and in each stream's prompt
SETTLE_S = 0.1  # for copies to end, and for routers to hear what is cached


def text(tokens: int) -> list[int]:
    return random.choices(range(100, 500), k=tokens)


class Tiers:
    def __init__(self, endpoint: Endpoint, url: str, hardware: Hardware, prefix: int) -> None:
        self._endpoint, self._url, self._hardware, self._prefix = endpoint, url, hardware, prefix

    async def measure(self) -> dict[str, object]:
        await asyncio.gather(*(self._ask(text(NEW_TOKENS), 8) for _ in range(STREAMS)))
        quiet = await self._streams()
        first_ms = await self._first_tokens()
        busy = [await self._streams() for _ in range(2)]
        if quiet["offloaded_bytes"] or not all(run["offloaded_bytes"] for run in busy):
            raise SystemExit(f"Only later runs may offload. Is the cluster new? {quiet}, {busy}")
        medians = {tier: median(samples) for tier, samples in first_ms.items()}
        return {
            "first_token_ms": first_ms,
            "times_sooner": {tier: medians["computed"] / ms for tier, ms in medians.items()},
            "streams_without_offload": quiet,
            "streams_with_offload": busy,
            "slowdown": fmean(run["token_ms"] for run in busy) / quiet["token_ms"] - 1,
        }

    async def _first_tokens(self) -> dict[str, list[float]]:
        """A reply of one token stays on the prefill worker, and a longer one is handed off."""
        it = self._hardware
        handed_off = [text(self._prefix) for _ in range(SAMPLES)]
        for prefix in handed_off:
            await self._ask(prefix + text(1), 2)
        # Enough to push those out of both of the prefill worker's tiers, and out of its device's.
        both, device = (
            -(-blocks * it.block_size // self._prefix)
            for blocks in (it.blocks + it.host_blocks, it.blocks)
        )
        fresh = [text(self._prefix) for _ in range(both)]
        plan = {
            "computed": fresh,
            "device": fresh[-1:] * SAMPLES,
            "host": fresh[-device - 1 :][:SAMPLES],
            "peer": handed_off,
        }
        return {tier: [await self._first_ms(p, tier) for p in plan[tier]] for tier in plan}

    async def _first_ms(self, prefix: list[int], tier: str) -> float:
        before = await self._counters()
        outcome = await self._ask(prefix + text(NEW_TOKENS), 1)
        found = await self._counters() - before
        found["computed"] = self._prefix - outcome.cached_tokens
        if found[tier] != self._prefix:
            raise SystemExit(f"A prefix was meant to be all {tier}, but its tokens were {found}.")
        return round(outcome.first_token_s * 1e3, 2)

    async def _streams(self) -> dict[str, float]:
        """The streams grow, and a whole prefix arrives among them. A full pool offloads as much."""
        await self._ask(prefix := text(self._prefix), 1)
        before, tokens = await self._counters(), self._prefix // 64
        outcomes = [Outcome(Arrival(0, NEW_TOKENS, tokens, ()), 0) for _ in range(STREAMS)]
        async with asyncio.TaskGroup() as streams:
            for outcome in outcomes:
                streams.create_task(self._endpoint.stream(text(NEW_TOKENS), outcome))
            while min(len(outcome.chunks_s) for outcome in outcomes) < 2:
                await asyncio.sleep(0.005)
            await self._ask(prefix + text(1), 2)
        blocks = (await self._counters() - before)["offloaded"]
        # The first gap is the stream's own hand-off.
        token_s = [(it.chunks_s[-1] - it.chunks_s[1]) / (tokens - 2) for it in outcomes]
        return {
            "token_ms": median(token_s) * 1e3,
            "longest_gap_ms": median(it.gaps_s[1:].max(initial=0) for it in outcomes) * 1e3,
            "offloaded_bytes": blocks * self._hardware.block_bytes,
        }

    async def _ask(self, prompt: list[int], tokens: int) -> Outcome:
        outcome = Outcome(Arrival(0, len(prompt), tokens, ()), 0)
        await self._endpoint.stream(prompt, outcome)
        return outcome

    async def _counters(self) -> Counter[str]:
        """Tokens found in each tier, and the blocks that the decode worker has offloaded."""
        await asyncio.sleep(SETTLE_S)
        with build_opener(ProxyHandler({})).open(f"{self._url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        counters = Counter[str]()
        for name, labels, value, *_ in (sample for family in families for sample in family.samples):
            if name == "baton_prefix_hit_tokens_total":
                counters[labels["tier"]] += int(value)
            elif name == "baton_kv_offloaded_blocks_total" and labels["role"] == "decode":
                counters["offloaded"] += int(value)
        return counters


async def measure(address: str, url: str, prefix: int) -> dict[str, object]:
    hardware = fetch_profile(Remote(address, None)).hardware
    async with open_grpc(address, None, None) as endpoint:
        return await Tiers(endpoint, url, hardware, prefix).measure()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prefix", type=int, default=16_384)
    args = parser.parse_args()
    print(json.dumps(uvloop.run(measure(args.address, args.url, args.prefix))))


if __name__ == "__main__":
    main()
