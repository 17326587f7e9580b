"""A small simulated cluster with no faults but those that a test makes."""

from random import Random

from baton.engine.plan import Hardware, StepCosts
from baton.protocol.job import SamplingParams
from baton.protocol.messages import Role
from baton.protocol.settings import Settings
from baton.router.dispatch import Dispatcher
from baton.router.request import Request, Token
from baton.simulation.cluster import SimCluster
from baton.simulation.network import Network
from baton.simulation.timeline import Timeline
from tests.simulation.toy_model import VOCABULARY, ToyDevice, reference

PREFILL, DECODE, BOTH = (Role.PREFILL,), (Role.DECODE,), (Role.PREFILL, Role.DECODE)
HARDWARE = {
    "costs": StepCosts(((1, 0.005), (16, 0.006), (256, 0.06)), False, 0.0, 0.0),
    "blocks": 512,
    "block_size": 4,
    "block_bytes": 1,
    "rows": 16,
    "step_tokens": 64,
    "context_len": 2048,
}


def text(length, seed=0):
    return Random(seed).choices(range(VOCABULARY), k=length)


class Rig:
    def __init__(self, *roles, hardware=(), **settings):
        self.timeline, self.network, self.times = Timeline(), Network(), {}
        settings = Settings(**{"routing": {"disaggregate": "always"}} | settings)
        self.hardware = Hardware(**HARDWARE | dict(hardware))
        self.cluster = SimCluster(self.timeline, settings, self.network)
        self.workers = [self.add_worker(role) for role in roles]
        self.router = self.cluster.add_router(Dispatcher(settings, Random(0)), self._on_event)
        self.run_until(lambda: self.router.dispatcher.ready)
        self.wait(0.2)

    def add_worker(self, roles):
        return self.cluster.add_worker(roles, ToyDevice(self.timeline, self.hardware))

    def start(self, prompt, max_tokens, n=1, **request):
        params = [SamplingParams(max_tokens=max_tokens, seed=seed) for seed in range(n)]
        choices = self.router.submit(Request("r", prompt, params, **request))
        self.times |= {choice: [self.timeline.now] for choice in choices}
        return choices if n > 1 else choices[0]

    def wait(self, seconds):
        self.timeline.run(self.timeline.now + seconds)

    def run_until(self, condition):
        assert self.timeline.run(self.timeline.now + 600, condition)

    def finish(self, *choices):
        """Every output must be right, and every block must come back."""
        self.run_until(lambda: all(choice.done for choice in choices))
        for choice in choices:
            assert choice.output == reference(choice.request.prompt, choice.params)
        pools = [worker.core.pool for worker in self.cluster.workers]
        self.run_until(lambda: all(pool.available == pool.total for pool in pools))
        self.wait(0.1)

    def complete(self, *args, **kwargs):
        self.finish(choice := self.start(*args, **kwargs))
        return choice

    def _on_event(self, event):
        if isinstance(event, Token):
            self.times[event.choice].append(self.timeline.now)
