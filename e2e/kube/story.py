"""Two releases of the chart, from install to uninstall, under traffic that must lose nothing.

`e2e/test_kubernetes.py` runs it in namespaces of its own, with a work folder and a checkpoint.
Most of the steps fill the time for which the first release has no Ray head.
"""

import base64
import json
import shutil
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from e2e.kube.network import Network, matches
from e2e.kube.node import Node
from e2e.kube.traffic import Traffic
from e2e.prometheus import Prometheus
from tests.deploy.control_plane import ControlPlane
from tests.deploy.programs import CHART

NAMESPACE = "llm"
MODEL = "tests/tiny"
COMMITS = {"blue": "b" * 40, "green": "9" * 40}
HEAD_DOWN_S = 65  # a raylet's own patience is 60 s

VALUES = {
    "model": {"name": MODEL, "cache": {"persistentVolumeClaim": {"claimName": "models"}}},
    "env": {"HF_HUB_OFFLINE": "1"},
    "router": {"replicas": 1},
    "settings": {"engine": {"cpu_threads": 1}, "kv": {"blocks": 256}},
}


class Story:
    def __init__(self, api, node, folder):
        self.api, self.node, self.folder = api, node, folder

    def tell(self):
        for step in (
            self.an_install_passes_its_probes_and_serves,
            self.workers_log_to_their_pod,
            self.a_scale_adds_a_pod,
            self.the_head_goes_down,
            self.prometheus_finds_every_pod_and_answers_every_dashboard,
            self.the_network_policies_keep_strangers_from_ray_and_redis,
            self.api_keys_rotate_with_no_restart,
            self.a_pod_drains_with_the_head_down,
            self.traffic_moves_to_a_second_release,
            self.an_upgrade_replaces_the_routers_and_flags_the_workers,
            self.an_outdated_pod_serves_until_its_replacement_does,
            self.traffic_moves_back_and_the_second_release_goes,
            self.the_head_returns_and_the_controller_carries_on,
            self.a_scale_down_removes_the_empty_pod,
        ):
            began = time.monotonic()
            step()
            print(f"{time.monotonic() - began:5.1f} s  {step.__name__}", flush=True)
            assert not self.traffic.faults, self.traffic.faults[:3]
        self.traffic.close()
        print(f"{self.traffic.served} requests were served, and none was lost")

    def an_install_passes_its_probes_and_serves(self):
        self.api.add_namespace(NAMESPACE)
        self.helm("install", "blue", "--set", "workers.handoverSeconds=2")
        self.kubectl("create", "-f", CHART.parent / "stable-service.yaml")
        self.await_serving("blue")
        self.api.helm("test", "blue", "--namespace", NAMESPACE)
        keys = self.api.get("secrets/blue-api-keys", NAMESPACE)["data"]["keys"]
        self.key = base64.b64decode(keys).decode()
        self.host = self.api.get("services/llm", NAMESPACE)["spec"]["clusterIP"]
        self.traffic = Traffic(self.host, self.key, MODEL)

    def workers_log_to_their_pod(self):
        [pod] = self.node.pods("blue", "worker")
        sources = {line["source"] for line in logged(pod, "Serving")}
        assert sources == {row["id"] for row in self.workers("blue")}

    def a_scale_adds_a_pod(self):
        self.ctl("blue", "scale", "--decode", "2", "--wait")
        workers = self.status("blue")["workers"]
        assert sorted(row["role"] for row in workers) == ["decode", "decode", "prefill"]
        assert {row["node"] for row in workers} == {p.ip for p in self.node.pods("blue", "worker")}
        assert len(self.node.pods("blue", "worker")) == 2
        self.ctl("blue", "doctor")  # fails if KV cannot pass between the pods

    def the_head_goes_down(self):
        self.node.operator.headless.add("blue")
        [head] = self.node.pods("blue", "head")
        with self.traffic.busy():
            for container in head.containers:
                container.kill()
        self.head_down_at = time.monotonic()
        self.kubectl("delete", "pod", head.name, "--wait=false")
        shared = "secrets.apiKeys.existingSecret=blue-api-keys"
        self.helm("install", "green", "--set", f"{shared},pools.prefill=0,workers.perPod=1")

    def prometheus_finds_every_pod_and_answers_every_dashboard(self):
        targets = {
            f"{pod.ip}:{pod.containers[0].port(endpoint['port'])}": {"namespace": NAMESPACE}
            | {step["targetLabel"]: step["replacement"] for step in endpoint["relabelings"]}
            for monitor in self.api.get("podmonitors", NAMESPACE)
            for endpoint in monitor["spec"]["podMetricsEndpoints"]
            for pod in self.node.pods("blue")
            if matches(monitor["spec"]["selector"], pod.metadata["labels"])
        }
        dashboards = self.api.get("configmaps/blue-dashboards", NAMESPACE)
        rules = self.api.get("prometheusrules/blue", NAMESPACE)
        with Prometheus(self.folder, targets) as prometheus:
            ready = 'sum(baton_worker_state{release="blue",state="ready"})'
            self.node.wait(lambda: prometheus.query(ready) == [3], "three workers' metrics")
            self.node.wait(
                lambda: not prometheus.unanswered(dashboards, rules),
                lambda: f"data for {prometheus.unanswered(dashboards, rules)}",
                timeout_s=60,
            )

    def the_network_policies_keep_strangers_from_ray_and_redis(self):
        router, worker, controller, redis = (
            self.node.pods("blue", component)[0]
            for component in ("router", "worker", "controller", "redis")
        )
        [stranger] = self.node.wait(
            lambda: [pod for pod in self.node.pods("green", "redis") if pod.ready], "another pod"
        )

        def reaches(source, target, port):
            script = f"(: </dev/tcp/{target.ip}/{port}) && echo open || true"
            return source.containers[0].exec("bash", "-c", script) == "open\n"

        for target, port, friend in ((worker, 52365, controller), (redis, 6379, router)):
            assert reaches(friend, target, port)
            assert not reaches(stranger, target, port)
        assert reaches(worker, controller, 52365) and not reaches(router, controller, 52365)
        assert reaches(stranger, router, 8000) and not reaches(worker, redis, 6379)

    def api_keys_rotate_with_no_restart(self):
        [router] = self.node.pods("blue", "router")

        def admits(key):
            url, headers = f"http://{router.ip}:8000/v1/models", {"Authorization": f"Bearer {key}"}
            return httpx.get(url, headers=headers, trust_env=False).is_success

        for keys, admitted in ((f"{self.key}\nsecond\n", True), (self.key, False)):
            self.api.patch("secrets/blue-api-keys", NAMESPACE, {"stringData": {"keys": keys}})
            self.node.wait(lambda want=admitted: admits("second") == want, "the keys changing")

    def a_pod_drains_with_the_head_down(self):
        kept, leaving = self.node.pods("blue", "worker")
        with self.traffic.busy():
            self.evict(leaving)
            self.node.wait(lambda: not leaving.is_alive(), "the pod stopping")
        assert logged(leaving, "Draining")
        assert self.metric("blue", "baton_failovers_total", cause="lost") == 0
        assert len(self.workers("blue")) == 2
        try:
            self.evict(kept)
        except httpx.HTTPStatusError as refusal:
            assert "disruption budget" in str(refusal)
        else:
            raise AssertionError("the last serving pod was evicted")

    def traffic_moves_to_a_second_release(self):
        self.await_serving("green")
        with self.traffic.busy():
            self.move_traffic("green")

    def an_upgrade_replaces_the_routers_and_flags_the_workers(self):
        [router], [worker] = self.node.pods("green", "router"), self.workers("green")
        assert not worker["outdated"]
        self.helm("upgrade", "green", "--reuse-values", "--set", "env.NEW=yes")
        self.node.wait(router.deleted.is_set, "a new router")
        with self.traffic.busy():
            self.node.wait(lambda: not router.is_alive(), "the old router stopping")
        self.node.wait(lambda: self.workers("green")[0]["outdated"], "a new controller")
        assert [row["id"] for row in self.workers("green")] == [worker["id"]]

    def an_outdated_pod_serves_until_its_replacement_does(self):
        [old] = self.node.pods("green", "worker")
        self.kubectl("delete", "pod", old.name, "--wait=false")
        self.node.wait(lambda: not old.is_alive(), "the old pod stopping")
        [worker] = self.node.wait(lambda: self.workers("green"), "the new worker")
        [new] = (pod for pod in self.node.pods("green", "worker") if pod.ip == worker["node"])
        assert not worker["outdated"]
        assert logged(new, "Serving")[0]["time"] < logged(old, "Draining")[0]["time"]

    def traffic_moves_back_and_the_second_release_goes(self):
        with self.traffic.busy():
            self.move_traffic("blue")
            self.api.helm("uninstall", "green", "--namespace", NAMESPACE)
            self.node.wait(lambda: not self.node.pods("green", "router"), "the routers stopping")
        for pod in self.node.pods("green"):  # spare the test their grace periods
            for container in pod.containers:
                container.kill()

    def the_head_returns_and_the_controller_carries_on(self):
        survivors = {row["id"] for row in self.workers("blue")}
        time.sleep(max(0, self.head_down_at + HEAD_DOWN_S - time.monotonic()))
        self.node.operator.headless.clear()
        self.node.wait(
            lambda: self.status("blue")["settled"] and len(self.workers("blue")) == 3,
            lambda: f"the drained worker's replacement: {self.status('blue')}",
        )
        assert survivors < {row["id"] for row in self.workers("blue")}
        self.traffic.await_replies()

    def a_scale_down_removes_the_empty_pod(self):
        self.helm("upgrade", "blue", "--reuse-values", "--set", "workers.idleSeconds=1")
        assert len(self.workers("blue")) == 3, "an upgrade undid the scale"
        with self.traffic.busy():
            self.ctl("blue", "scale", "--decode", "1", "--wait")
        self.node.wait(lambda: len(self.node.pods("blue", "worker")) == 1, "the pod's removal")

    def helm(self, verb, release, *args):
        args = [release, CHART, "--namespace", NAMESPACE, "--server-side=false", *args]
        if verb == "upgrade":
            return self.api.helm(verb, *args)
        values = VALUES | {"model": VALUES["model"] | {"revision": COMMITS[release]}}
        return self.api.helm(verb, *args, "--values", CHART / "values-cpu.yaml", values=values)

    def kubectl(self, *args):
        return self.api.kubectl("--namespace", NAMESPACE, *args)

    def evict(self, pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        self.api.call("POST", f"pods/{pod.name}/eviction", NAMESPACE, body)

    def await_serving(self, release):
        def serving():
            ready = {pod.name for pod in self.node.pods(release) if pod.ready}
            return len(ready) == 5 and self.status(release)["settled"]

        self.node.wait(serving, f"all pods of {release} becoming ready")

    def move_traffic(self, release):
        """Open connections stay where they are, so new clients take over."""
        before = self.metric(release, "baton_requests_total", outcome="ok")
        selector = {"app.kubernetes.io/instance": release}
        self.api.patch("services/llm", NAMESPACE, {"spec": {"selector": selector}})

        def moved():
            self.traffic.reconnect()
            return self.metric(release, "baton_requests_total", outcome="ok") > before + 8

        self.node.wait(moved, f"traffic reaching {release}")

    def ctl(self, release, *args):
        """As `kubectl exec` in a router."""
        return self.node.pods(release, "router")[-1].containers[0].exec("clusterctl", *args)

    def status(self, release):
        return json.loads(self.ctl(release, "status", "--json"))

    def workers(self, release):
        return [row for row in self.status(release)["workers"] if row["state"] == "ready"]

    def metric(self, release, name, **labels):
        url = f"http://{self.node.pods(release, 'router')[-1].ip}:8000/metrics"
        families = text_string_to_metric_families(httpx.get(url, trust_env=False).text)
        samples = (sample for family in families for sample in family.samples)
        [value] = (s.value for s in samples if s.name == name and s.labels == labels)
        return value


def logged(pod, start):
    """The JSON lines on its stdout whose message starts so."""
    lines = (line for line in pod.containers[0].log().splitlines() if line.startswith("{"))
    return [line for line in map(json.loads, lines) if line["message"].startswith(start)]


def main(folder, checkpoint):
    for commit in COMMITS.values():
        cached = (
            f"claim-models/huggingface/hub/models--{MODEL.replace('/', '--')}/snapshots/{commit}"
        )
        shutil.copytree(checkpoint, folder / cached)
    network = Network(folder)
    with ControlPlane(folder) as api:
        Story(api, Node(api, network, folder), folder).tell()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
