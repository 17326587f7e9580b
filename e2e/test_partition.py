"""Two Ray nodes in network namespaces, joined by one cable and with no route anywhere else."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from e2e.cluster import TINY, Cluster, wait_for
from e2e.ray_node import TOKEN, RayNode
from e2e.traffic import ANSWERS, PROMPTS, Traffic, same_as_now
from tests.cluster.redis_server import require

NEAR, FAR = "192.0.2.1", "192.0.2.2"
# UCX looks for network devices in /sys, so each namespace gets its own.
ISOLATED = ["unshare", "--net", "--mount", "sh", "-c", 'mount -t sysfs sys /sys && exec "$@"', "-"]
CUT = """table inet cut {
    chain input { type filter hook input priority 0; iifname "cable" drop; }
    chain output { type filter hook postrouting priority 0; oifname "cable" drop; }
}"""


def test_two_nodes_serve_across_tcp_and_lose_nothing_to_a_partition(checkpoint):
    tools = all(map(shutil.which, ["ip", "nft", "unshare", "nsenter"]))
    allowed = tools and subprocess.run([*ISOLATED, "nft", "list", "tables"]).returncode == 0
    require(allowed, "needs root, and: apt-get install iproute2 nftables util-linux")
    command = [*ISOLATED, sys.executable, "-m", "e2e.test_partition", checkpoint()]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def lay_cable(stack):
    """Join this namespace to a new one. Returns the prefix that runs a command there."""
    assert not run("ip", "link", "show", "up"), "this must be a new network namespace"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = stack.enter_context(subprocess.Popen([*ISOLATED, "sh", "-c", "echo; cat"], **pipes))
    holder.stdout.readline()
    far = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd"]
    run("ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", str(holder.pid))
    for prefix, address in (([], NEAR), (far, FAR)):
        run(*prefix, "ip", "address", "add", f"{address}/24", "dev", "cable")
        for device in ("lo", "cable"):
            run(*prefix, "ip", "link", "set", device, "up")
    return far


def sent_bytes():
    return json.loads(run("ip", "-json", "-stats", "link", "show", "cable"))[0]["stats64"]["tx"][
        "bytes"
    ]


def kv_crosses_the_cable(cluster):
    before = sent_bytes()
    with cluster.client() as client:
        timing = client.complete(PROMPTS[0].prompt, max_tokens=4, cache_salt=str(before)).timing
    return 0 < timing.transfer_bytes <= sent_bytes() - before


def partition_and_heal(model):
    with ExitStack() as stack:
        far = lay_cable(stack)
        tcp = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "cable"}  # or it would find shared memory
        head = stack.enter_context(
            RayNode(tcp, node_ip_address=NEAR, num_cpus=1, resources={"near": 1})
        )
        joined = {"head": False, "gcs_address": head.address, "resources": {"far": 1}}
        stack.enter_context(RayNode(tcp, far, node_ip_address=FAR, num_cpus=1, **joined))
        settings = TINY | {
            "engine.device": "cpu",
            "node.log_path": f"/proc/{os.getpid()}/fd/2",
            "ray_address": head.address,
            "placement.prefill_resources": {"near": 1},
            "placement.decode_resources": {"far": 1},
            "failover.silence_s": 2,
            "lease.ttl_s": 1,
            "health.frozen_s": 120,
        }
        cluster = stack.enter_context(Cluster(model, settings, env=TOKEN))
        workers = [(row["id"], row["node"]) for row in cluster.workers()]
        assert [node for _, node in workers] == [NEAR, FAR]
        assert kv_crosses_the_cable(cluster)

        cases = [*PROMPTS[:2], *ANSWERS[:2]]
        with Traffic(cluster, same_as_now(cluster, cases), cases) as traffic:
            run(*far, "nft", "--file", "-", input=CUT)
            wait_for(lambda: not cluster.workers("decode"), "the partition showing")
            traffic.wait_for_more()
            run(*far, "nft", "delete", "table", "inet", "cut")
            cluster.wait_settled()
            traffic.wait_for_more()
        assert [(row["id"], row["node"]) for row in cluster.workers()] == workers
        wait_for(lambda: kv_crosses_the_cable(cluster), "hand-offs resuming")
        cluster.assert_at_rest()


if __name__ == "__main__":
    partition_and_heal(sys.argv[1])
