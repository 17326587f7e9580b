"""A real etcd and kube-apiserver on loopback, with the KubeRay CRD."""

import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from e2e.cluster import free_ports, wait_for
from tests.cluster.redis_server import require
from tests.deploy.programs import need, run

SERVICE_RANGE = "10.96.0.0/16"

_GROUPS = {
    "apis/apps/v1": ("deployments", "statefulsets"),
    "apis/ray.io/v1": ("rayclusters",),
    "apis/networking.k8s.io/v1": ("networkpolicies",),
    "apis/monitoring.coreos.com/v1": ("podmonitors", "prometheusrules"),
    "apis/rbac.authorization.k8s.io/v1": ("roles", "rolebindings"),
    "apis/apiextensions.k8s.io/v1": ("customresourcedefinitions",),
}


def need_control_plane():
    need("helm", "etcd", "kube-apiserver", "kubectl", "openssl")
    hint = "set KUBERAY_CRD to the path of KubeRay 1.7's ray.io_rayclusters.yaml"
    require(Path(os.environ.get("KUBERAY_CRD", "")).is_file(), hint)


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"
        self.ca_file = folder / "apiserver.crt"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def launch(self, program, *args):
        with (self.folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen([program, *map(str, args)], stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)

    def helm(self, *args, values=None):
        given = ["--values", "-"] if values else []
        homes = {f"HELM_{kind}_HOME": str(self.folder) for kind in ("CACHE", "CONFIG", "DATA")}
        env = os.environ | homes | {"KUBECACHEDIR": str(self.folder)}
        command = ["helm", *args, *given, "--kubeconfig", self.kubeconfig]
        return run(*command, stdin=json.dumps(values), env=env, timeout_s=240)

    def kubectl(self, *args, stdin=None):
        options = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.folder]
        return run("kubectl", *options, *args, stdin=stdin)

    def get(self, path, namespace=None):
        """An object such as `pods/NAME`, or the items of a collection such as `pods`."""
        found = self.call("GET", path, namespace)
        return found.get("items", found)

    def create(self, path, namespace, name, **fields):
        metadata = fields.pop("metadata", {}) | ({"name": name} if name else {})
        return self.call("POST", path, namespace, {"metadata": metadata, **fields})

    def patch(self, path, namespace, change):
        """A list is a JSON patch, and a dict is merged."""
        kind = "json-patch" if isinstance(change, list) else "merge-patch"
        return self.call("PATCH", path, namespace, change, f"application/{kind}+json")

    def call(self, method, path, namespace, body=None, content_type="application/json"):
        plural = path.partition("/")[0]
        group = next((group for group, kinds in _GROUPS.items() if plural in kinds), "api/v1")
        url = f"/{group}/namespaces/{namespace}/{path}" if namespace else f"/{group}/{path}"
        reply = self._http.request(
            method,
            url,
            params={} if method == "GET" else {"fieldValidation": "Strict"},
            content=None if body is None else json.dumps(body),
            headers={"Content-Type": content_type},
        )
        if reply.is_error:
            raise httpx.HTTPStatusError(reply.text, request=reply.request, response=reply)
        return reply.json()

    def add_namespace(self, name):
        """One that admits only pods that meet the `restricted` standard."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("namespaces", None, name, metadata={"labels": labels})
        self.create("serviceaccounts", name, "default")

    def _start(self):
        folder, token = self.folder, secrets.token_hex(16)
        client_port, peer_port, self.port = free_ports(3)
        etcd, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
        self.launch(
            "etcd",
            *("--data-dir", folder / "etcd", "--initial-cluster", f"default={peer}"),
            *("--listen-client-urls", etcd, "--advertise-client-urls", etcd),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
        )
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.launch(
            "kube-apiserver",
            *("--etcd-servers", etcd, "--cert-dir", folder, "--secure-port", self.port),
            *("--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1"),
            *("--endpoint-reconciler-type", "none", "--service-cluster-ip-range", SERVICE_RANGE),
            *("--token-auth-file", folder / "tokens.csv", "--authorization-mode", "RBAC"),
            *("--service-account-issuer", "https://kubernetes.default"),
            *("--service-account-key-file", folder / "accounts.key"),
            *("--service-account-signing-key-file", folder / "accounts.key"),
        )
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(self.ca_file),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

        def started():
            return (folder / "kube-apiserver.log").read_text()[-3000:]

        wait_for((folder / "apiserver.key").exists, started)  # written after the certificate
        self._http = self.enter_context(
            httpx.Client(
                base_url=cluster["server"],
                headers={"Authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=self.ca_file),
                timeout=60,
                trust_env=False,
            )
        )
        wait_for(self._is_ready, started, 120, poll_s=0.2)
        self.kubectl("create", "-f", os.environ["KUBERAY_CRD"])
        for kind in ("PodMonitor", "PrometheusRule"):
            self._add_prometheus_kind(kind)
        wait_for(self._lists_the_new_kinds, "the CRDs")

    def _is_ready(self):
        with suppress(httpx.TransportError):
            return self._http.get("/readyz").is_success

    def _lists_the_new_kinds(self):
        """In both forms of discovery, which follow the CRDs a little late."""
        paths = ("/apis/ray.io/v1", "/apis/monitoring.coreos.com/v1")
        accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
        pages = (
            "".join(self._http.get(path).text for path in paths),
            self._http.get("/apis", headers={"Accept": accept}).text,
        )
        kinds = ("RayCluster", "PodMonitor", "PrometheusRule")
        return all(kind in page for page in pages for kind in kinds)

    def _add_prometheus_kind(self, kind):
        """Only its name: the API server accepts any fields in these."""
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        self.create("customresourcedefinitions", None, f"{plural}.{group}", spec=spec)
