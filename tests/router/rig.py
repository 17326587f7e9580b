"""Drives a dispatcher by hand, as its workers and its clock would."""

from collections import defaultdict
from random import Random

from baton.protocol.job import SamplingParams
from baton.protocol.messages import Prefilled, Submit, Update
from baton.protocol.settings import Settings
from baton.router.dispatch import TICK_S, Dispatcher
from baton.router.request import Request
from tests.router.parts import greeting, load

STOP = 2


class Rig:
    def __init__(self, workers=(), seed=0, placement=None, **settings):
        settings = Settings.model_validate({"routing": {"disaggregate": "always"}} | settings)
        self.dispatcher = Dispatcher(settings, Random(seed), placement)
        self.now = 0.0
        self.roles = {}
        self.commands, self.events = defaultdict(list), []
        for name, roles in dict(workers).items():
            self.join(name, roles)

    def join(self, name, roles, hello=None, **fields):
        self.roles[name] = roles
        self.hear(name, greeting=hello or greeting(name), load=load(roles, **fields))

    def hear(self, name, **fields):
        self.dispatcher.receive(name, Update(**fields), self.now)
        self.collect()

    def report(self, name, **fields):
        self.hear(name, load=load(self.roles[name], **fields))

    def lose(self, name):
        del self.roles[name]
        self.dispatcher.link_down(name, self.now)
        self.collect()

    def wait(self, seconds, frozen=()):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for name in self.roles:
                if name not in frozen:
                    self.hear(name)
            self.dispatcher.tick(self.now)
            self.collect()

    def submit(self, prompt=(7, 8, 9), n=1, params=None, **fields):
        params = SamplingParams(**{"max_tokens": 100, "stop_token_ids": (STOP,)} | (params or {}))
        choices = self.dispatcher.submit(
            Request("r", list(prompt), [params] * n, **fields), self.now
        )
        self.collect()
        return choices[0] if n == 1 else choices

    def emit(self, name, choice, *tokens, job_id=None, skip=0):
        """Have a worker send the tokens that follow the choice's output, or `skip` further on."""
        start = len(choice.request.prompt) + len(choice.output) + skip
        job_id = job_id or choice.job_id
        self.hear(
            name,
            notes=[] if choice.output else [Prefilled(job_id, 0, 0.0, 0.0)],
            job_ids=[job_id] * len(tokens),
            positions=list(range(start, start + len(tokens))),
            tokens=list(tokens),
        )

    def collect(self):
        for name, commands in self.dispatcher.take_commands().items():
            self.commands[name] += commands
        self.events += self.dispatcher.take_events()

    def sent(self, name, kind=Submit):
        return [command for command in self.commands[name] if isinstance(command, kind)]

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def assert_at_rest(self):
        dispatcher = self.dispatcher
        assert (dispatcher.running, len(dispatcher.queue), dispatcher.queue.tokens) == (0, 0, 0)
        assert not dispatcher.fleet.computing
        for worker in dispatcher.fleet.workers.values():
            assert not (
                worker.jobs or worker.starting or worker.starting_tokens or worker.suspicion
            )


def route(choice):
    return choice.timing.prefill_worker, choice.timing.decode_worker
