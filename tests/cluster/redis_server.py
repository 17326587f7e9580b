"""A real Redis on a free loopback port."""

import os
import shutil
import socket
import subprocess

import pytest

from e2e.cluster import free_ports, wait_for


def require(available, hint):
    """Skip a test whose tools are missing, except in CI, which must have them all."""
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(hint)


class RedisServer:
    """It saves nothing, so a restart loses all its data."""

    def __init__(self):
        require(shutil.which("redis-server"), "needs Redis: apt-get install redis-server")
        [self.port] = free_ports(1)
        self.url = f"redis://:hush-hush@127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        options = ["--bind", "127.0.0.1", "--save", "", "--requirepass", "hush-hush"]
        self._process = subprocess.Popen(
            ["redis-server", "--port", str(self.port), *options], stdout=subprocess.DEVNULL
        )
        wait_for(self._listens, "Redis starting")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
