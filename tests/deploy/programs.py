"""The outside programs that the chart's tests drive, and the chart as Helm renders it."""

import json
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.cluster.redis_server import require

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm"

_PACKAGES = {
    "helm": "kubernetes-helm from conda-forge",
    "etcd": "etcd from conda-forge",
    "kubectl": "kubernetes-client from conda-forge",
    "kube-apiserver": "kubernetes-server from conda-forge",
    "kube-controller-manager": "kubernetes-server from conda-forge",
    "kube-proxy": "kubernetes-server from conda-forge",
    "prometheus": "Debian's prometheus",
    "promtool": "Debian's prometheus",
    "redis-server": "Debian's redis-server",
    "bwrap": "Debian's bubblewrap",
    "ip": "Debian's iproute2",
    "nft": "Debian's nftables",
    "openssl": "Debian's openssl",
}


def need(*programs):
    for program in programs:
        hint = f"needs {program}: install {_PACKAGES[program]}, or run `. .ci/tools`"
        require(shutil.which(program), hint)


class Failed(AssertionError):
    """A program's refusal, with what it printed."""


def run(*command, stdin=None, timeout_s=120, **options):
    command = [str(part) for part in command]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=timeout_s, **options
    )
    if done.returncode:
        raise Failed(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def render(values=None, *args, release="blue"):
    """The chart's objects, by kind and name."""
    need("helm")
    command = ["helm", "template", release, CHART, "--namespace", "llm", *args, "--values", "-"]
    objects = yaml.load_all(run(*command, stdin=json.dumps(values or {})), yaml.CSafeLoader)
    return {(each["kind"], each["metadata"]["name"]): each for each in objects if each}
