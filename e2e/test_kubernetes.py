"""The chart's own containers, as local processes under a real API server. See `e2e/kube/`."""

import os
import subprocess
import sys

import pytest

from tests.cluster.redis_server import require
from tests.deploy.control_plane import need_control_plane
from tests.deploy.programs import ROOT, need

_OWN_NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
_LIMIT_S = 600


@pytest.mark.timeout(_LIMIT_S + 30)
def test_two_releases_lose_no_request_from_install_to_uninstall(tmp_path, checkpoint):
    need_control_plane()
    need(
        "kube-controller-manager", "kube-proxy", "redis-server", "prometheus", "bwrap", "ip", "nft"
    )
    require(os.geteuid() == 0, "needs root, to make network namespaces")
    story = [sys.executable, "-m", "e2e.kube.story", tmp_path, checkpoint()]
    env = {key: os.environ[key] for key in ("PATH", "KUBERAY_CRD")} | {"HOME": str(tmp_path)}
    try:
        subprocess.run([*_OWN_NAMESPACES, *story], cwd=ROOT, env=env, timeout=_LIMIT_S, check=True)
    except subprocess.SubprocessError:
        for log in sorted(tmp_path.glob("*/*.log")):
            print(f"\n--- {log}\n{log.read_text(errors='replace')[-2000:]}")
        raise
