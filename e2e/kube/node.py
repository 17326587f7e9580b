"""A Kubernetes cluster of one node, with no container engine.

The API server, the built-in controllers and kube-proxy are the real ones. The kubelet, the network
plugin and the KubeRay operator are stand-ins.
"""

import threading
import time

from e2e.cluster import wait_for
from e2e.kube.kuberay import Operator
from e2e.kube.network import NODE_IP
from e2e.kube.pod import Pod

_CONTROLLERS = "deployment,replicaset,statefulset,endpointslice,disruption,garbagecollector"
_ROUND_S = 0.4


class Node:
    def __init__(self, api, network, folder):
        self._api, self._network, self._folder = api, network, folder
        self.operator = Operator(api)
        self._pods = {}
        self._crashes = []
        threading.excepthook = self._crashed
        network.publish(443, api.port)
        status = {"addresses": [{"type": "InternalIP", "address": NODE_IP}]}
        api.create("nodes", None, "node", status=status)
        api.launch(
            "kube-controller-manager",
            *("--kubeconfig", api.kubeconfig, "--controllers", _CONTROLLERS),
            *("--leader-elect=false", "--secure-port", 0),
        )
        api.launch(
            "kube-proxy",
            *("--kubeconfig", api.kubeconfig, "--proxy-mode", "nftables"),
            *("--hostname-override", "node", "--healthz-bind-address", "127.0.0.1"),
            # Zero leaves the kernel's settings alone.
            *("--conntrack-max-per-core", 0, "--oom-score-adj", 0),
            *("--conntrack-tcp-timeout-established", 0, "--conntrack-tcp-timeout-close-wait", 0),
        )
        api.callback(setattr, threading, "excepthook", lambda _: None)  # all fail without the API
        threading.Thread(target=self._run, daemon=True).start()

    def pods(self, release=None, component=None):
        """The pods that are still here, oldest first."""
        wanted = {"app.kubernetes.io/instance": release, "app.kubernetes.io/component": component}
        return [
            pod
            for pod in list(self._pods.values())
            if pod.is_alive()
            and all(not v or pod.metadata.get("labels", {}).get(k) == v for k, v in wanted.items())
        ]

    def wait(self, condition, what, timeout_s=180):
        def met():
            assert not self._crashes, f"the node failed: {self._crashes[0]!r}"
            return condition()

        return wait_for(met, what, timeout_s, poll_s=0.2)

    def _crashed(self, event):
        threading.__excepthook__(event)
        self._crashes.append(event.exc_value)

    def _run(self):
        while True:
            self._round()
            time.sleep(_ROUND_S)

    def _round(self):
        pods = self._api.get("pods")
        self._network.update(pods, self._api.get("services"), self._api.get("networkpolicies"))
        for manifest in pods:
            uid = manifest["metadata"]["uid"]
            if uid not in self._pods:
                self._pods[uid] = Pod(self._api, self._network, self._folder, manifest)
                self._pods[uid].start()
            if "deletionTimestamp" in manifest["metadata"]:
                self._pods[uid].deleted.set()
        for uid in self._pods.keys() - {manifest["metadata"]["uid"] for manifest in pods}:
            self._pods[uid].deleted.set()  # the API server drops a finished pod at once
        self.operator.reconcile(pods)
