"""A stand-in for the kubelet and the container runtime, for one pod.

A container is its own command, environment and volumes, run by bubblewrap as the pod's user with a
read-only root and its own PID 1. The "image" is this Python environment and the host's /usr.
"""

import base64
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.deploy.programs import ROOT, Failed, run

_IMAGE = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys", sys.base_prefix, sys.prefix]
_BASE_ENV = {
    "PATH": f"{sys.prefix}/bin:/usr/local/bin:/usr/bin:/bin",
    "USER": "baton",
    "KUBERNETES_SERVICE_HOST": "kubernetes.default",
}
_EAGER_PROBE_S = 0.5  # until a probe first passes, to save the test's time
_VOLUME_SYNC_S = 1


class Pod(threading.Thread):
    def __init__(self, api, network, folder, manifest):
        super().__init__(daemon=True)
        self._api, self._network = api, network
        self.metadata, self.spec = manifest["metadata"], manifest["spec"]
        self.name, self.namespace = self.metadata["name"], self.metadata["namespace"]
        self.folder = folder / self.name
        self.folder.mkdir(exist_ok=True)  # a StatefulSet uses its names again
        self.ip = network.add_pod(self.name)
        self.containers = []
        self.deleted = threading.Event()
        self._reported = None

    def run(self):
        self._call(
            "POST", "/binding", {"metadata": {"name": self.name}, "target": {"name": "node"}}
        )
        self._report("Pending")
        self._network.await_pod(self.ip)
        self._sync_volumes(first=True)
        for spec in self.spec.get("initContainers", ()):
            self.containers = [init := Container(self, self._network, spec)]
            while init.process.poll() is None and not self.deleted.wait(0.1):
                pass
            assert self.deleted.is_set() or init.process.returncode == 0, init.log()
        if not self.deleted.is_set():
            self._serve()
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        for container in self.containers:
            container.stop(deadline)
        self._network.remove_pod(self.name)
        with suppress(httpx.HTTPStatusError):  # it may be gone already
            self._call("DELETE", "", {"gracePeriodSeconds": 0})

    def _serve(self):
        self.containers = [Container(self, self._network, spec) for spec in self.spec["containers"]]
        for container in self.containers:
            container.start_probes()
        synced_at = time.monotonic()
        while not self.deleted.wait(0.1):
            for container in self.containers:
                exited = container.process.poll() is not None and not container.signalled
                assert not exited or self.spec["containers"][0]["name"] == "test", container.log()
            code = self.containers[0].process.poll()
            self._report({None: "Running", 0: "Succeeded"}.get(code, "Failed"))
            if time.monotonic() - synced_at > _VOLUME_SYNC_S:
                synced_at = time.monotonic()
                with suppress(httpx.HTTPStatusError):  # its release is being uninstalled
                    self._sync_volumes(first=False)

    @property
    def ready(self):
        return self._reported == ("Running", True)

    def _report(self, phase):
        ready = phase == "Running" and all(container.ready for container in self.containers)
        if (phase, ready) == self._reported:
            return
        state = {"running": {}} if phase == "Running" else {"waiting": {}}
        status = {
            "phase": phase,
            "podIP": self.ip,
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [
                {"name": spec["name"], "ready": ready, "state": state}
                for spec in self.spec["containers"]
            ],
        }
        self._api.patch(f"pods/{self.name}/status", self.namespace, {"status": status})
        self._reported = phase, ready

    def _call(self, method, path, body):
        self._api.call(method, f"pods/{self.name}{path}", self.namespace, body)

    def volume(self, name):
        [volume] = (volume for volume in self.spec["volumes"] if volume["name"] == name)
        if claim := volume.get("persistentVolumeClaim"):
            return self.folder.parent / f"claim-{claim['claimName']}"
        return self.folder / name

    def _sync_volumes(self, first):
        for volume in self.spec.get("volumes", ()):
            folder = self.volume(volume["name"])
            folder.mkdir(exist_ok=True)
            for name, text in self._files(volume, first).items():
                (folder / "..draft").write_text(text)
                (folder / "..draft").replace(folder / name)

    def _files(self, volume, first):
        if source := volume.get("configMap"):
            return self._api.get(f"configmaps/{source['name']}", self.namespace)["data"]
        if source := volume.get("secret"):
            return self._secret(source["secretName"])
        if first and (source := volume.get("downwardAPI")):
            return {item["path"]: self.lookup(item) for item in source["items"]}
        if first and "projected" in volume:
            path = f"serviceaccounts/{self.spec['serviceAccountName']}/token"
            token = self._api.call("POST", path, self.namespace, {"spec": {}})["status"]["token"]
            return {"token": token, "ca.crt": self._api.ca_file.read_text()}
        return {}

    def lookup(self, source):
        if reference := source.get("secretKeyRef"):
            return self._secret(reference["name"])[reference["key"]]
        value = {"metadata": self.metadata, "status": {"podIP": self.ip}}
        for key, quoted in re.findall(r"(\w+)|\['(.+)'\]", source["fieldRef"]["fieldPath"]):
            value = value[key or quoted]
        return value

    def _secret(self, name):
        data = self._api.get(f"secrets/{name}", self.namespace)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


class Container:
    def __init__(self, pod, network, spec):
        self._pod, self._spec = pod, spec
        self.env = dict(_BASE_ENV)
        for variable in spec.get("env", ()):
            source, text = variable.get("valueFrom"), variable.get("value", "")
            self.env[variable["name"]] = pod.lookup(source) if source else self._expand(text)
        self._sandbox = [*network.enter(pod.name), *self._bubblewrap(network)]
        command = [self._expand(part) for part in spec["command"] + spec.get("args", [])]
        if command[0] == "redis-server":
            command += ["--bind", "127.0.0.1"]
            network.publish(6379, 6379, pod.name)
        if "RAY_AUTH_MODE" in self.env:  # Ray must not start where it would look for a cloud
            assert self.env["RAY_USAGE_STATS_ENABLED"] == "0"
            assert self.exec("sh", "-c", "cat ~/ray_bootstrap_config.yaml") == "max_workers: 0"
        self._log = pod.folder / f"{spec['name']}.log"
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._sandbox, *command],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.ready = self.signalled = False

    def log(self):
        return self._log.read_text(errors="replace")

    def exec(self, *command, timeout_s=120):
        return run(*self._sandbox, *command, env=self.env, timeout_s=timeout_s)

    def start_probes(self):
        threading.Thread(target=self._probe, daemon=True).start()

    def stop(self, deadline):
        """The preStop hook, SIGTERM to PID 1, and SIGKILL at the deadline."""
        with suppress(subprocess.TimeoutExpired):
            if self.process.poll() is None and (hook := self._spec.get("lifecycle")):
                left_s = deadline - time.monotonic()
                self.exec(*hook["preStop"]["exec"]["command"], timeout_s=left_s)
            self._signal("terminate")
            self.process.wait(max(0, deadline - time.monotonic()))
        self.kill()

    def kill(self):
        self._signal("kill")
        self.process.wait()

    def _signal(self, how):
        self.signalled = True
        with suppress(psutil.NoSuchProcess):
            for init in psutil.Process(self.process.pid).children():
                getattr(init, how)()

    def _probe(self):
        startup, readiness = self._spec.get("startupProbe"), self._spec.get("readinessProbe")
        while startup and not self.passes(startup) and self._wait(_EAGER_PROBE_S):
            pass
        if liveness := self._spec.get("livenessProbe"):
            threading.Thread(target=self._keep_alive, args=[liveness], daemon=True).start()
        while readiness and not self.passes(readiness) and self._wait(2 * _EAGER_PROBE_S):
            pass
        self.ready = True
        for failures in self._failures(readiness) if readiness else ():
            self.ready = failures < readiness["failureThreshold"]

    def _keep_alive(self, probe):
        if any(failures >= probe["failureThreshold"] for failures in self._failures(probe)):
            self.stop(time.monotonic() + self._pod.spec["terminationGracePeriodSeconds"])

    def _failures(self, probe):
        """After each try, how many in a row have failed."""
        failures = 0
        while self._wait(probe["periodSeconds"]):
            failures = 0 if self.passes(probe) else failures + 1
            yield failures

    def _wait(self, seconds):
        return not self._pod.deleted.wait(seconds) and self.process.poll() is None

    def passes(self, probe):
        timeout_s = probe["timeoutSeconds"]
        with suppress(Failed, OSError, subprocess.TimeoutExpired):
            if action := probe.get("exec"):
                self.exec(*action["command"], timeout_s=timeout_s)
                return True
            action = probe.get("httpGet") or probe["tcpSocket"]
            address = self._pod.ip, self.port(action["port"])
            with socket.create_connection(address, timeout_s) as connection:
                if "path" not in action:
                    return True
                connection.sendall(f"GET {action['path']} HTTP/1.1\r\nHost: pod\r\n\r\n".encode())
                return connection.recv(65536).startswith(b"HTTP/1.1 200")
        return False

    def port(self, name):
        named = {port["name"]: port["containerPort"] for port in self._spec.get("ports", ())}
        return named.get(name, name)

    def _expand(self, text):
        return re.sub(
            r"\$\$|\$\((\w+)\)", lambda m: self.env.get(m[1], m[0]) if m[1] else "$", text
        )

    def _bubblewrap(self, network):
        user = self._pod.spec["securityContext"]
        options = ["bwrap", "--unshare-user", "--unshare-ipc", "--unshare-uts", "--unshare-pid"]
        options += ["--uid", str(user["runAsUser"]), "--gid", str(user["runAsGroup"])]
        options += ["--as-pid-1", "--die-with-parent", "--hostname", self._pod.name]
        options += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        for mount in sorted(self._spec.get("volumeMounts", ()), key=lambda m: m["mountPath"]):
            source = self._pod.volume(mount["name"]) / mount.get("subPath", "")
            options += ["--bind", str(source), mount["mountPath"]]
        for path in (*_IMAGE, str(ROOT)):
            options += ["--ro-bind-try", path, path]
        options += ["--ro-bind", str(network.hosts), "/etc/hosts"]
        resolver = os.path.realpath("/etc/resolv.conf")
        if Path(resolver).is_relative_to("/etc"):  # only the names in /etc/hosts exist
            options += ["--ro-bind", str(network.hosts.with_name("resolv.conf")), resolver]
        return [*options, "--remount-ro", "/"]
