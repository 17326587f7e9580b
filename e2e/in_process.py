"""A real router and real workers, joined by gRPC and NIXL, in the test's own process.

With no Ray in between, a test can script a worker's drafts and watch what it commits.
"""

import asyncio
import threading
from itertools import count

import httpx

from baton.client import Client
from baton.engine.models.resolve import resolve_model
from baton.protocol.settings import Settings
from baton.router.app import Router
from baton.worker.worker import Worker
from e2e.cluster import free_ports, wait_for

_NAMES = count()


class InProcess:
    def __init__(self, model, *roles, **settings):
        http_port, grpc_port = free_ports(2)
        settings["engine"] = {"device": "cpu", "cpu_threads": 1} | settings.get("engine", {})
        self.settings = Settings(http_port=http_port, grpc_port=grpc_port, **settings)
        self.spec = resolve_model(str(model), random_weights=False)
        self.workers = []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._router = self._call(self._start_router())
        for each in roles:
            self.add_worker(each)
        self.client = Client(f"127.0.0.1:{grpc_port}")
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{http_port}", timeout=60, trust_env=False
        )

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        try:
            if not error_type:
                wait_for(lambda: all(map(_at_rest, self.workers)), "blocks being released", 20)
        finally:
            self.client.close()
            self.http.close()
            self._call(self._router.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            for worker in self.workers:
                worker.close()

    def add_worker(self, roles, ranks=1):
        name = f"w{len(self.workers)}-{next(_NAMES)}"
        worker = Worker(
            self.spec,
            self.settings,
            roles=roles,
            host="127.0.0.1",
            secret="s",
            name=name,
            ranks=ranks,
        )
        self._list([*self.workers, worker])
        wait_for(lambda: name in self._router.loads(), "the worker's link")

    def lose(self, worker):
        """Cut a worker off in the middle of whatever it is doing."""
        worker.close()
        self._list([other for other in self.workers if other is not worker])

    def total(self, counter):
        return sum(getattr(worker._core.tally, counter) for worker in self.workers)

    def _list(self, workers):
        self.workers = workers
        self._loop.call_soon_threadsafe(self._router.set_workers, [w.record for w in workers])

    async def _start_router(self):
        router = Router(self.spec, self.settings, secret="s")
        await router.start(lambda _: None)
        return router

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)


def _at_rest(worker):
    load = worker.load()
    return load.leases == 0 and load.blocks.free + load.blocks.cached == load.blocks.total
