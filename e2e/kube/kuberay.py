"""A stand-in for the KubeRay 1.7 operator: it keeps a RayCluster's pods, built as KubeRay does.

Ray's own autoscaler runs beside the head, and changes the counts through the API server.
"""

import copy

_BASH = ["/bin/bash", "-c", "--"]
_GCS_PORT, _AGENT_PORT = 6379, 52365
_AUTOSCALER = (
    "ray kuberay-autoscaler --cluster-name $(RAY_CLUSTER_NAME) "
    "--cluster-namespace $(RAY_CLUSTER_NAMESPACE)"
)


class Operator:
    def __init__(self, api):
        self._api = api
        self._prepared = set()
        self.headless = set()  # clusters whose head is not replaced, for now

    def reconcile(self, pods):
        for cluster in self._api.get("rayclusters"):
            metadata, spec = cluster["metadata"], cluster["spec"]
            if metadata["uid"] not in self._prepared:
                self._prepared.add(metadata["uid"])
                self._prepare(cluster)
            head = {"groupName": "headgroup", "replicas": 1} | spec["headGroupSpec"]
            groups = [] if metadata["name"] in self.headless else [head]
            for group in groups + spec["workerGroupSpecs"]:
                self._keep(cluster, group, pods)

    def _keep(self, cluster, group, pods):
        namespace = cluster["metadata"]["namespace"]
        wanted = _identity(cluster, group).items()
        own = [pod for pod in pods if wanted <= pod["metadata"].get("labels", {}).items()]
        unwanted = group.get("scaleStrategy", {}).get("workersToDelete", [])
        for pod in own:
            name = pod["metadata"]["name"]
            ended = pod["status"]["phase"] in ("Failed", "Succeeded") or name in unwanted
            if ended and "deletionTimestamp" not in pod["metadata"]:
                self._api.call("DELETE", f"pods/{name}", namespace)
        # A pod that is stopping still counts. With the autoscaler on, a surplus is left to it.
        for _ in range(group["replicas"] - len(own)):
            self._api.create("pods", namespace, None, **build_pod(cluster, group))

    def _prepare(self, cluster):
        name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
        selector = {"ray.io/cluster": name, "ray.io/node-type": "head"}
        rules = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
            {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
        ]

        def create(plural, name, **fields):
            self._api.create(plural, namespace, name, metadata=_owned(cluster), **fields)

        service = cluster["spec"]["headGroupSpec"]["headService"]["spec"]
        service = service | {"selector": selector, "ports": [{"port": _GCS_PORT}]}
        create("services", f"{name}-head-svc", spec=service)
        create("serviceaccounts", name)
        create("roles", name, rules=rules)
        role, account = {"kind": "Role", "name": name}, {"kind": "ServiceAccount", "name": name}
        create("rolebindings", name, roleRef=role, subjects=[account])


def build_pod(cluster, group):
    spec, name = cluster["spec"], cluster["metadata"]["name"]
    head = group["groupName"] == "headgroup"
    host = f"{name}-head-svc.{cluster['metadata']['namespace']}.svc.cluster.local"
    address = f"{'127.0.0.1' if head else host}:{_GCS_PORT}"
    pod = copy.deepcopy(group["template"])
    pod["metadata"] |= _owned(cluster) | {"generateName": f"{name}-{group['groupName']}-"}
    pod["metadata"]["labels"] |= _identity(cluster, group)
    pod["spec"]["restartPolicy"] = "Never"
    ray = pod["spec"]["containers"][0]
    token = {"secretKeyRef": {"name": spec["authOptions"]["secretName"], "key": "auth_token"}}
    shared = [
        *_values(RAY_AUTH_MODE=spec["authOptions"]["mode"]),
        {"name": "RAY_AUTH_TOKEN", "valueFrom": token},
        *_fields(
            RAY_CLUSTER_NAME="metadata.labels['ray.io/cluster']",
            RAY_CLUSTER_NAMESPACE="metadata.namespace",
        ),
    ]
    ray["env"] += shared
    params = dict(group["rayStartParams"])
    if head:
        tolerance = spec["gcsFaultToleranceOptions"]
        params |= {"dashboard-host": "0.0.0.0", "no-monitor": "true"}
        params["redis-password"] = "$REDIS_PASSWORD"
        ray["env"] += [{"name": "REDIS_PASSWORD", **tolerance["redisPassword"]}]
        if user := tolerance.get("redisUsername"):
            params["redis-username"] = "$REDIS_USERNAME"
            ray["env"] += [{"name": "REDIS_USERNAME", **user}]
        ray["env"] += _values(
            RAY_REDIS_ADDRESS=tolerance["redisAddress"],
            RAY_external_storage_namespace=cluster["metadata"]["uid"],
            RAY_enable_autoscaler_v2="true",
        )
        pod["spec"]["serviceAccountName"] = name
        pod["spec"]["containers"].append(_autoscaler(spec["autoscalerOptions"], ray, shared))
        for container in pod["spec"]["containers"]:
            _add_empty_dir(pod, container, "ray-logs", "/tmp/ray")
    else:
        params["address"] = address
        ray["env"] += _values(RAY_gcs_rpc_server_reconnect_timeout_s="600", FQ_RAY_IP=host)
        # KubeRay's own loop starts Python every 5 s. This one waits for the port first.
        wait = f"until timeout 1 bash -c ': </dev/tcp/{host}/{_GCS_PORT}' 2>&-; do sleep 0.3; done"
        script = f"{wait}; until ray health-check --address {address}; do sleep 1; done"
        inherited = {k: ray[k] for k in ("image", "securityContext", "env", "volumeMounts")}
        init = {"name": "wait-gcs-ready", "command": _BASH, "args": [script]}
        pod["spec"]["initContainers"] = [init | copy.deepcopy(inherited)]
    _add_empty_dir(pod, ray, "shared-mem", "/dev/shm")

    params |= {"metrics-export-port": "8080", "dashboard-agent-listen-port": str(_AGENT_PORT)}
    start = f"ray start {'--head ' * head}{_flags(params | {'block': 'true'})}"
    if pod["metadata"]["annotations"].get("ray.io/overwrite-container-cmd") != "true":
        steps = [*ray.get("command", []), f"ulimit -n 65536; {start}"]
        ray["command"], ray["args"] = _BASH, [" && ".join(steps)]
    ray["env"] += _values(KUBERAY_GEN_RAY_START_CMD=start, RAY_ADDRESS=address)
    ray["env"] += _values(RAY_NODE_TYPE_NAME=group["groupName"], RAY_USAGE_STATS_KUBERAY_IN_USE="1")
    ray["env"] += _fields(RAY_CLOUD_INSTANCE_ID="metadata.name")
    probe = {"httpGet": {"path": "/api/healthz", "port": _AGENT_PORT}, "periodSeconds": 5}
    ray.setdefault("livenessProbe", probe | {"timeoutSeconds": 2, "failureThreshold": 120})
    ray.setdefault("readinessProbe", probe | {"timeoutSeconds": 2, "failureThreshold": 10})
    return pod


def _autoscaler(options, ray, shared):
    env = [*shared, *_fields(RAY_HEAD_POD_NAME="metadata.name"), *_values(KUBERAY_CRD_VER="v1")]
    return {
        "name": "autoscaler",
        "image": ray["image"],
        "command": _BASH,
        "args": [_AUTOSCALER],
        "env": env + options["env"],
        "volumeMounts": list(options["volumeMounts"]),
        "securityContext": options["securityContext"],
    }


def _flags(params):
    """A true or false parameter is a switch, except for a few that take a value."""
    flags = []
    for key, value in sorted(params.items()):
        if value not in ("true", "false") or key in ("include-dashboard", "include-log-monitor"):
            flags.append(f"--{key}={value}")
        elif value == "true":
            flags.append(f"--{key}")
    return " ".join(flags)


def _add_empty_dir(pod, container, name, path):
    if all(mount["mountPath"] != path for mount in container["volumeMounts"]):
        container["volumeMounts"].append({"name": name, "mountPath": path})
        if all(volume["name"] != name for volume in pod["spec"]["volumes"]):
            pod["spec"]["volumes"].append({"name": name, "emptyDir": {}})


def _identity(cluster, group):
    return {
        "ray.io/cluster": cluster["metadata"]["name"],
        "ray.io/group": group["groupName"],
        "ray.io/node-type": "head" if group["groupName"] == "headgroup" else "worker",
    }


def _owned(cluster):
    owner = {key: cluster["metadata"][key] for key in ("name", "uid")}
    owner |= {"apiVersion": "ray.io/v1", "kind": "RayCluster", "controller": True}
    return {"ownerReferences": [owner]}


def _values(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def _fields(**paths):
    return [{"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in paths.items()]
