"""What the chart renders and refuses, and the image that it runs."""

import json
import shlex
from importlib.metadata import version
from pathlib import PurePath

import pytest
import yaml

from baton.cluster.config import load_settings, walk
from deploy import values_schema
from tests.deploy.programs import CHART, ROOT, Failed, render, run

GPU_VALUES = ("--values", CHART / "values-gpu.yaml")


def settings_of(objects, tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text(objects["ConfigMap", "blue-settings"]["data"]["settings.yaml"])
    return load_settings(path, {}, {}, [])


def groups_of(objects):
    groups = objects["RayCluster", "blue"]["spec"]["workerGroupSpecs"]
    return {group["groupName"]: group for group in groups}


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def env_of(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def test_the_schema_follows_the_settings():
    committed = json.loads(values_schema.PATH.read_text())
    assert committed == values_schema.values(), "run `python -m deploy.values_schema`"
    known = {part for name, _ in walk() for part in (name, name.partition(".")[0])}
    assert known >= values_schema.CHART_SETTINGS


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("device=tpu", "/device"),
        ("pools.decode=0", "/pools/decode"),
        ("router.replica=2", "'replica' not allowed"),
        ("router.service.type=Ingress", "/router/service/type"),
        ("workers.decode.gpus=2", "'gpus' not allowed"),
        ("workers.sharedMemory=lots", "/workers/sharedMemory"),
        ("workers.minPods=9", "minPods must not exceed"),
        ("model.revision=main", "/model/revision"),
        ("model.name=/elsewhere/model", "/model/name"),
        ("redis.url=redis://:secret@host:6379", "/redis/url"),
        ("redis.url=redis://host:6379", "needs secrets.redis.existingSecret"),
        ("settings.kv.block_sise=16", "'block_sise' not allowed"),
        ("settings.speculation.method=guess", "/settings/speculation/method"),
        ("settings.host=127.0.0.1", "'host' not allowed"),
        ("settings.placement.decode_ranks=4", "must fit in one pod"),
    ],
)
def test_a_bad_value_is_refused_by_name(assignment, complaint):
    with pytest.raises(Failed) as refusal:
        render(None, "--set", assignment)
    assert complaint in str(refusal.value).partition("failed:")[2]


def test_a_name_that_the_operator_would_reject_is_refused():
    with pytest.raises(Failed, match="must start with a letter"):
        render(release="8b")


def test_by_default_one_pod_holds_both_roles(tmp_path):
    objects = render()
    group = groups_of(objects)["workers"]
    assert (group["replicas"], group["rayStartParams"]["num-gpus"]) == (1, "2")
    assert container_of(group)["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert settings_of(objects, tmp_path).engine.device == "cuda"
    assert not any(kind == "PodMonitor" for kind, _ in objects)


def test_each_role_can_have_its_own_hardware_and_rdma(tmp_path):
    values = {"workers": {"decode": {"perPod": 4}}, "settings": {"placement": {"decode_ranks": 4}}}
    objects = render(values, *GPU_VALUES, "--set", "monitoring.enabled=true")
    settings, groups = settings_of(objects, tmp_path), groups_of(objects)
    assert settings.kv.host_bytes == 32 << 30
    for role, gpus in (("prefill", 1), ("decode", 4)):
        group, container = groups[role], container_of(groups[role])
        [resources] = shlex.split(group["rayStartParams"]["resources"])
        assert (
            json.loads(resources).keys() == getattr(settings.placement, f"{role}_resources").keys()
        )
        assert group["replicas"] == 2
        assert container["resources"]["limits"] == {"nvidia.com/gpu": gpus, "rdma/hca": 1}
        assert env_of(container)["UCX_NET_DEVICES"] == "mlx5_0:1"
        assert group["template"]["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "roce"
    assert (
        len(
            {
                str(groups[role]["template"]["spec"]["nodeSelector"])
                for role in ("prefill", "decode")
            }
        )
        == 2
    )
    assert len(objects["PodMonitor", "blue-worker"]["spec"]["podMetricsEndpoints"]) == 4


def test_an_rdma_pod_that_cannot_lock_memory_says_so_and_starts_no_ray():
    [check] = container_of(groups_of(render(None, *GPU_VALUES))["decode"])["command"]
    with pytest.raises(Failed, match=r"failed:\nRDMA needs locked memory"):
        run("bash", "-c", f"ulimit() {{ [ $1 != -l ]; }}; {check} && ulimit -n; echo ray")


def test_shared_gpus_get_a_metrics_port_for_each_worker():
    group = groups_of(render({"settings": {"placement": {"gpu_share": 0.5}}}))["workers"]
    assert [port["containerPort"] for port in container_of(group)["ports"]] == [*range(9400, 9404)]


def test_text_stays_text(tmp_path):
    text = 'a "b" $(HOME) {{ .c }}: #d\ne'
    values = {
        "env": {"TEXT": text},
        "model": {"name": "/cache/my model: #1"},
        "settings": {"speculation": {"method": False}},
    }
    objects = render(values, release="blue")
    assert env_of(container_of(groups_of(objects)["workers"]))["TEXT"] == text.replace("$", "$$")
    settings = settings_of(objects, tmp_path)
    assert (settings.model, settings.speculation.method) == ("/cache/my model: #1", "off")


def test_only_a_change_to_the_worker_pods_makes_them_outdated(tmp_path):
    def revision(values):
        objects = render(values)
        wanted = settings_of(objects, tmp_path).node.revision
        assert env_of(container_of(groups_of(objects)["workers"]))["BATON_NODE__REVISION"] == wanted
        return wanted

    unrelated = {"router": {"replicas": 5}, "pools": {"decode": 4}, "workers": {"maxPods": 3}}
    assert revision({}) == revision(unrelated) != revision({"image": {"tag": "next"}})


def test_nothing_is_left_that_the_operator_rejects_or_waits_for():
    bundled = render()["RayCluster", "blue"]
    assert bundled["spec"]["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert "networkPolicy" not in bundled["spec"]
    assert bundled["metadata"]["annotations"]["ray.io/gcs-ft-deletion-timeout"] == "1"

    own = {"redis": {"existingSecret": "own"}}
    objects = render({"redis": {"url": "rediss://me@redis.example:6380"}, "secrets": own})
    spec = objects["RayCluster", "blue"]["spec"]
    tolerance = spec["gcsFaultToleranceOptions"]
    assert tolerance["redisAddress"] == "rediss://redis.example:6380"
    assert tolerance["redisUsername"] == {"value": "me"}
    assert tolerance["redisPassword"]["valueFrom"]["secretKeyRef"]["name"] == "own"
    # The Job that cleans Redis is a copy of the head, and starts after the uninstall.
    volumes = spec["headGroupSpec"]["template"]["spec"]["volumes"]
    assert not any("configMap" in volume for volume in volumes)
    token = objects["Secret", spec["authOptions"]["secretName"]]
    assert token["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"


def test_existing_secrets_replace_the_generated_ones():
    names = ("apiKeys", "adminKey", "rayToken", "redis")
    objects = render(
        {"secrets": {name: {"existingSecret": f"own-{name.lower()}"} for name in names}}
    )
    text = json.dumps(list(objects.values()))
    assert not any(kind == "Secret" for kind, _ in objects)
    assert all(f"own-{name.lower()}" in text for name in names)
    assert not any(name in text for name in ("blue-api-keys", "blue-admin-key", "blue-ray-token"))


def test_limiting_the_clients_still_admits_the_test_and_prometheus():
    app = {"podSelector": {"matchLabels": {"app": "chat"}}}
    policy = render({"networkPolicy": {"clients": [app]}})["NetworkPolicy", "blue-router"]
    clients, monitoring = policy["spec"]["ingress"]
    assert clients["from"][0] == app
    assert clients["from"][1]["podSelector"]["matchExpressions"][0]["values"] == ["test"]
    assert monitoring["ports"] == [{"port": 8000}]


def test_the_image_has_the_whole_package_and_the_charts_user_and_version():
    ignored = (ROOT / ".dockerignore").read_text().split()
    needed = [path.resolve().relative_to(ROOT.resolve()) for path in (ROOT / "baton").iterdir()]
    for path in (*needed, *map(PurePath, ("pyproject.toml", "constraints.txt", "README.md"))):
        assert not any(PurePath(path.parts[0]).match(pattern) for pattern in ignored), path
    pod = render()["Deployment", "blue-router"]["spec"]["template"]["spec"]
    assert f"\nUSER {pod['securityContext']['runAsUser']}\n" in (ROOT / "Dockerfile").read_text()
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version(
        "baton-serve"
    )
