"""Checks grammars in child processes, before any worker sees them.

A short grammar can take llguidance a long time, or overflow its stack with a chain of references.
Neither can be caught inside a process, so a child takes the risk.
"""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from hashlib import sha256

from baton.router.errors import Fault, RequestError

COMPILE_LIMIT_S = 2.0
_START_LIMIT_S = 30.0
_CHILDREN = 2
_REMEMBERED = 4096
# Its stack is smaller than a worker's, so what passes here cannot overflow there.
_CHILD = """
import json, resource, sys, threading
from llguidance import LLMatcher

def serve():
    print(flush=True)
    for grammar in sys.stdin.buffer:
        failed, notes = LLMatcher.validate_grammar_with_warnings(grammar.decode())
        print(json.dumps(notes[0][:500] if failed else ""), flush=True)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1 << 20)
threading.Thread(target=serve).start()
"""


class GrammarChecker:
    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._turns = asyncio.Semaphore(_CHILDREN)
        self._problems: dict[bytes, str] = {}

    async def check(self, grammar: str) -> None:
        line = grammar.encode() + b"\n"
        key = sha256(line).digest()
        if key not in self._problems:
            async with self._turns:
                if key not in self._problems:  # an equal one may have been ahead in the queue
                    problem = await self._compile(line)
                    if len(self._problems) >= _REMEMBERED:
                        self._problems.clear()
                    self._problems[key] = problem
        if problem := self._problems[key]:
            raise RequestError(f"the schema or grammar cannot be used: {problem}")

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _compile(self, line: bytes) -> str:
        self._idle = [child for child in self._idle if child.returncode is None]
        child = self._idle.pop() if self._idle else await _start()
        answer = b""
        try:
            async with asyncio.timeout(COMPILE_LIMIT_S):
                if child.stdin and child.stdout:
                    child.stdin.write(line)
                    answer = await child.stdout.readline()
        except TimeoutError:
            message = f"the schema or grammar takes over {COMPILE_LIMIT_S:g} s to compile"
            raise RequestError(message) from None
        finally:
            if answer:
                self._idle.append(child)
            else:
                await _end(child)
        return json.loads(answer) if answer else "its references are nested too deeply"


async def _start() -> Process:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", _CHILD),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        start_new_session=True,  # it outlasts a Ctrl-C while the router drains, and ends with stdin
    )
    try:
        async with asyncio.timeout(_START_LIMIT_S):
            if child.stdout and await child.stdout.readline():
                return child
        raise RequestError("the grammar checker did not start", Fault.INTERNAL)
    except BaseException:
        await _end(child)
        raise


async def _end(child: Process) -> None:
    if child.returncode is None:
        child.kill()
    await child.wait()
