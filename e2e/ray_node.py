"""A node of a Ray cluster that outlives Baton's controllers. It asks nothing of the network."""

import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from baton.cluster.embedded_ray import keep, private_environment

TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}


class RayNode:
    """`params` are Ray's. `prefix` is a command to run it under."""

    def __init__(self, env=None, prefix=(), **params):
        home = Path(tempfile.mkdtemp(prefix="baton-", dir="/tmp"))
        params = {"node_ip_address": "127.0.0.1", "num_gpus": 0} | params
        self._keeper = subprocess.Popen(
            [*prefix, sys.executable, "-m", "e2e.ray_node", home, json.dumps(params)],
            env=private_environment(home) | TOKEN | (env or {}),
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        self.address = self._keeper.stdout.readline().strip()
        assert self.address and " " not in self.address, self.address
        return self

    def __exit__(self, *_):
        self._keeper.communicate()

    def process(self, name):
        return next(p for p in psutil.Process(self._keeper.pid).children() if p.name() == name)


if __name__ == "__main__":
    keep(Path(sys.argv[1]), **json.loads(sys.argv[2]))
