"""Checks grammars in child processes, before any worker sees them.

A short grammar can take llguidance a long time, or overflow its stack with a chain of references.
Neither can be caught inside a process, so a child takes the risk.
"""

import asyncio
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from subprocess import DEVNULL, PIPE, Popen
from threading import get_ident

from baton.router.errors import Fault, RequestError

COMPILE_LIMIT_S = 2.0  # of CPU time, so a busy host gives the same verdict
_CHILDREN = 2
_REMEMBERED = 4096
# Its stack is smaller than a worker's, so what passes here cannot overflow there.
_CHILD = """
import json, resource, signal, sys, threading
from llguidance import LLMatcher

def serve():
    for line in sys.stdin.buffer:
        limit_s, grammar = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        failed, notes = LLMatcher.validate_grammar_with_warnings(grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(notes[0][:500] if failed else ""), flush=True)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1 << 20)
thread = threading.Thread(target=serve)
thread.start()
thread.join()
"""


class GrammarChecker:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_CHILDREN, "baton-grammar")
        self._children: dict[int, Popen[bytes]] = {}  # by thread
        self._problems: dict[bytes, str] = {}

    async def check(self, grammar: str) -> None:
        key = sha256(grammar.encode()).digest()
        if (problem := self._problems.get(key)) is None:
            problem = await asyncio.wrap_future(self._threads.submit(self._problem, key, grammar))
        if problem:
            raise RequestError(f"the schema or grammar cannot be used: {problem}")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self._children:
            self._children.popitem()[1].communicate()

    def _problem(self, key: bytes, grammar: str) -> str:
        if (problem := self._problems.get(key)) is None:  # an equal one may have been just ahead
            if len(self._problems) >= _REMEMBERED:
                self._problems.clear()
            problem = self._problems[key] = self._compile(grammar)
        return problem

    def _compile(self, grammar: str) -> str:
        child = self._children.get(get_ident())
        if child is None or child.poll() is not None:
            # In its own session it outlasts a Ctrl-C while the router drains. It ends with stdin.
            command = [sys.executable, "-P", "-c", _CHILD]
            child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
            self._children[get_ident()] = child
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps([COMPILE_LIMIT_S, grammar]).encode() + b"\n")
            child.stdin.flush()
        if answer := child.stdout.readline():
            return str(json.loads(answer))
        child.communicate()
        if child.returncode == -signal.SIGPROF:
            return f"it takes over {COMPILE_LIMIT_S:g} s to compile"
        if child.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
            return "its references are nested too deeply"
        raise RequestError(f"the grammar checker exited with {child.returncode}", Fault.INTERNAL)
