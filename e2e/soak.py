"""A soak: `python -m e2e.soak [--minutes 10] [--seed 0]`.

A tiny model serves checked requests, some of which are cancelled, while workers are killed, frozen,
drained, scaled and moved between roles. It fails on a failed request, a wrong token, a held block,
or memory that grows.
"""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from random import Random
from statistics import median

import psutil

from e2e.cluster import TINY, Cluster
from e2e.traffic import Traffic, same_as_now
from tests.checkpoints import save_checkpoint

SETTINGS = TINY | {
    "kv.blocks": 256,
    "scheduler.step_tokens": 64,
    "lease.ttl_s": 2,
    "health.max_backoff_s": 1,
}
# oneDNN keeps about 2 MB for each size of step that it has met, which would look like a leak.
NO_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
WARM_UP_S = 45  # of a process's life, before its memory is judged
GROWTH_LIMIT_MB = 16


def disturb(cluster, random):
    """The oldest worker is never harmed, so that its memory can be watched."""
    workers = sorted(cluster.workers(), key=lambda row: psutil.Process(row["pid"]).create_time())
    victim = random.choice(workers[1:])
    event = random.choice(["kill", "kill", "freeze", "drain", "scale", "roles"])
    if event == "kill":
        psutil.Process(victim["pid"]).kill()
    elif event == "freeze":  # past the lease, and sometimes past the routers' patience
        psutil.Process(victim["pid"]).suspend()
        time.sleep(random.uniform(1, 6))
        psutil.Process(victim["pid"]).resume()
    elif event == "drain":
        assert cluster.ctl("drain", victim["id"]).returncode == 0
    else:
        total = len(workers) if event == "roles" else 5 - len(workers)
        decode = random.randint(1, total)
        result = cluster.ctl("scale", "--prefill", total - decode, "--decode", decode, "--wait")
        assert result.returncode == 0, result.stderr
    cluster.wait_settled(without=[victim["id"]] if event == "kill" else [])
    return event


def soak(model, minutes, seed):
    random, events, memory_mb = Random(seed), Counter(), defaultdict(list)

    def keep(case):
        return random.randrange(case.max_tokens) if random.random() < 0.2 else None

    with Cluster(model, SETTINGS, env=NO_KERNEL_CACHE) as cluster:
        end = time.monotonic() + minutes * 60
        with Traffic(cluster, same_as_now(cluster), keep=keep) as traffic:
            while (left_s := end - time.monotonic()) > 0:
                events[event := disturb(cluster, random)] += 1
                traffic.wait_for_more()
                for process in cluster.processes():
                    if time.time() - process.create_time() > WARM_UP_S and process.cmdline():
                        name = f"{process.name()} {process.pid}"
                        memory_mb[name].append(process.memory_info().rss / 1e6)
                print(f"{left_s:4.0f} s left: {event}, {sum(traffic.finished.values())} requests")
        cluster.assert_at_rest()
        moved = cluster.metric("baton_failovers_total")
    print(f"{sum(traffic.finished.values())} requests right, {moved:.0f} moved; {dict(events)}")
    growth = {}
    for name, samples in memory_mb.items():
        if (third := len(samples) // 3) >= 2:
            growth[name] = median(samples[-third:]) - median(samples[:third])
            print(f"{name}: {samples[-1]:.0f} MB, {growth[name]:+.1f} from first third to last")
    assert growth, "too short a run to judge memory"
    assert max(growth.values()) < GROWTH_LIMIT_MB, "memory grew"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(save_checkpoint(folder), options.minutes, options.seed)
