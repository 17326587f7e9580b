"""Helm against a real API server. No controller runs, so no pod starts."""

import base64

import pytest

from tests.deploy.control_plane import ControlPlane, need_control_plane
from tests.deploy.programs import CHART, Failed

EXTERNAL_REDIS = [
    "--set=redis.url=rediss://baton@redis.example:6380,secrets.redis.existingSecret=own-redis"
]
KINDS = (
    *("rayclusters", "deployments", "statefulsets", "services", "configmaps", "networkpolicies"),
    *("podmonitors", "prometheusrules"),
)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    need_control_plane()
    with ControlPlane(tmp_path_factory.mktemp("kube")) as api:
        yield api


class Release:
    def __init__(self, api, namespace, *values):
        self.api, self.namespace, self._values = api, namespace, values
        api.add_namespace(namespace)

    def helm(self, verb, *args):
        return self.api.helm(verb, "blue", CHART, "-n", self.namespace, *self._values, *args)

    def get(self, path):
        return self.api.get(path, self.namespace)

    def group(self):
        return self.get("rayclusters/blue")["spec"]["workerGroupSpecs"][1]

    def autoscale(self):
        """The patch that Ray's autoscaler sends."""
        group = "/spec/workerGroupSpecs/1"
        changes = {"replicas": 5, "scaleStrategy": {"workersToDelete": ["idle"]}}
        patch = [{"op": "replace", "path": f"{group}/{k}", "value": v} for k, v in changes.items()]
        self.api.patch("rayclusters/blue", self.namespace, patch)

    def assert_still_scaled(self):
        group = self.group()
        assert (group["replicas"], group["scaleStrategy"]["workersToDelete"]) == (5, ["idle"])

    def secrets(self):
        own = (secret for secret in self.get("secrets") if secret["type"] == "Opaque")
        return {secret["metadata"]["name"]: secret["data"] for secret in own}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("gpus", []),
        ("cpu", ["--values", CHART / "values-cpu.yaml"]),
        ("rdma", ["--values", CHART / "values-gpu.yaml"]),
        ("external-redis", EXTERNAL_REDIS),
    ],
)
def test_a_release_installs_upgrades_and_uninstalls_and_keeps_its_size(api, name, values):
    api.helm("lint", "--strict", CHART, *values)
    release = Release(api, name, *values)
    release.helm("install", "--server-side=false")
    manifest = api.helm("get", "manifest", "blue", "-n", name)
    api.kubectl("apply", "-n", name, "--dry-run=server", "--validate=strict", "-f-", stdin=manifest)
    assert len(release.get("podmonitors")) == 2
    assert bool(release.get("statefulsets")) == (values != EXTERNAL_REDIS)
    secrets = release.secrets()
    assert len({str(data) for data in secrets.values()}) == 4 - (values == EXTERNAL_REDIS)

    release.autoscale()
    release.helm("upgrade", "--set=image.tag=next,pools.decode=3,workers.maxPods=9")
    release.assert_still_scaled()
    assert release.group()["maxReplicas"] == 9
    assert release.group()["template"]["spec"]["containers"][0]["image"] == "baton:next"
    assert release.secrets() == secrets

    api.helm("uninstall", "blue", "-n", name)
    assert not [item for kind in KINDS for item in release.get(kind)]
    assert release.secrets() == secrets


def test_a_server_side_upgrade_keeps_the_size_too(api):
    release = Release(api, "server-side")
    release.helm("install")
    release.autoscale()
    release.helm("upgrade", "--set=router.replicas=3,settings.lease.ttl_s=9,pools.decode=3")
    release.assert_still_scaled()
    with pytest.raises(Failed, match=r"conflict.*workerGroupSpecs"):
        release.helm("upgrade", "--set=image.tag=next")
    release.helm("upgrade", "--set=image.tag=next", "--server-side=false")
    release.assert_still_scaled()
    assert release.group()["template"]["spec"]["containers"][0]["image"] == "baton:next"


def test_an_upgrade_keeps_edited_keys_and_refuses_to_change_a_serving_model(api):
    release = Release(api, "serving")
    release.helm("install", "--set=model.name=some/typo")
    api.patch("secrets/blue-api-keys", "serving", {"stringData": {"keys": "one\ntwo\n"}})
    release.helm("upgrade", "--set=model.name=some/model")
    assert base64.b64decode(release.secrets()["blue-api-keys"]["keys"]) == b"one\ntwo\n"
    status = {"status": {"replicas": 1, "readyReplicas": 1}}
    api.patch("deployments/blue-router/status", "serving", status)
    with pytest.raises(Failed, match=r"is serving some/model.*second release"):
        release.helm("upgrade", "--set=model.name=other/model")


def test_the_gpu_pods_are_valid_and_meet_the_restricted_standard(api):
    """The CRD alone checks neither, and the end-to-end test creates CPU pods only."""
    values = ["--values", CHART / "values-gpu.yaml", "--set=model.tokenSecret=hub"]
    release = Release(api, "pods", *values)
    release.helm("install")
    api.create("pods", "pods", "worker", **release.group()["template"])
    release.helm("upgrade", "--set=kvTransfer.rdma.ipcLock=true")
    with pytest.raises(Exception, match=r"violates PodSecurity.*IPC_LOCK"):
        api.create("pods", "pods", "root", **release.group()["template"])
    api.create("serviceaccounts", "default", "default")
    api.create("pods", "default", "root", **release.group()["template"])
