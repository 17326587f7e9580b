"""A worker with no model behind a real link: it writes whatever its script says, a token a step."""

import asyncio
import os
from itertools import count

import grpc

from baton.protocol import link
from baton.protocol.job import TokenLogprobs
from baton.protocol.messages import (
    BEAT_S,
    Cancel,
    Failed,
    Inspection,
    Prefilled,
    Submit,
    Update,
    WorkerRecord,
)
from tests.router.parts import BOTH, greeting, load

METRICS = '# TYPE baton_fake_total counter\nbaton_fake_total{worker="%s"} 1\n'


def counting(job):
    return (100 + position % 200 for position in count(len(job.tokens)))


def scored(token, top):
    """Made-up logprobs that depend on the token alone."""
    return TokenLogprobs(-token / 64, [40 + i for i in range(top)], [-i - 1.0 for i in range(top)])


class FakeWorker:
    """`script(job)` gives the job's tokens, or a message to fail it with. None skips a step."""

    def __init__(self, name, secret, script=counting, step_s=0.0):
        self.name, self.secret, self.script, self.step_s = name, secret, script, step_s
        self.submitted, self.running = [], {}
        self.step_jobs = None  # the most jobs in a step
        self.held = False  # takes jobs and beats, but computes nothing

    async def start(self, port=0):
        self._server = grpc.aio.server(options=link.CHANNEL_OPTIONS)
        methods = {
            link.ATTACH: grpc.stream_stream_rpc_method_handler(self._attach),
            link.INSPECT: grpc.unary_unary_rpc_method_handler(self._inspect),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(link.SERVICE, methods)]
        )
        self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        await self._server.start()
        address = f"127.0.0.1:{self.port}"
        self.record = WorkerRecord(id=self.name, address=address, pid=os.getpid(), node="local")
        return self

    async def stop(self):
        await self._server.stop(None)

    async def _inspect(self, _, context):
        return link.encode(Inspection(load(BOTH), METRICS % self.name))

    async def _attach(self, requests, context):
        if dict(context.invocation_metadata())[link.SECRET_KEY] != self.secret:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong secret")
        news, clock = asyncio.Event(), asyncio.get_running_loop().time
        reader = asyncio.create_task(self._read(requests, news))
        try:
            hello = Update(greeting=greeting(self.name), load=load(BOTH))
            await context.write(link.encode([hello]))
            while True:
                began = clock()
                if self.running and not self.held:
                    await context.write(link.encode([self._step()]))
                    await asyncio.sleep(began + self.step_s - clock())
                    continue
                news.clear()
                try:
                    await asyncio.wait_for(news.wait(), 0.02 if self.held else BEAT_S)
                except TimeoutError:
                    await context.write(link.encode([Update(load=load(BOTH))]))
        finally:
            reader.cancel()
            self.running.clear()

    async def _read(self, requests, news):
        async for message in requests:
            for command in link.decode_commands(message):
                if isinstance(command, Submit):
                    job = command.job
                    self.submitted.append(job)
                    script = self.script(job)
                    tokens = script if isinstance(script, str) else iter(script)
                    self.running[job.id] = [job, tokens, len(job.tokens)]
                elif isinstance(command, Cancel):
                    self.running.pop(command.job_id, None)
            news.set()

    def _step(self):
        update = Update()
        for job, tokens, position in list(self.running.values())[: self.step_jobs]:
            if isinstance(tokens, str):
                update.endings.append(Failed(job.id, tokens))
                del self.running[job.id]
                continue
            if (token := next(tokens)) is None:
                continue
            params = job.params
            if position == len(job.tokens):
                top, prompt = params.prompt_logprobs, job.tokens[1 : job.prompt_len]
                scores = None if top is None else [scored(t, top) for t in prompt]
                update.notes.append(Prefilled(job.id, job.prompt_len // 16 * 16, 0.25, 0.5, scores))
            if params.logprobs is not None:
                update.logprobs[len(update.tokens)] = scored(token, params.logprobs)
            update.job_ids.append(job.id)
            update.positions.append(position)
            update.tokens.append(token)
            self.running[job.id][2] += 1
            if token in params.stop_token_ids or position + 1 == job.prompt_len + params.max_tokens:
                del self.running[job.id]
        return update
