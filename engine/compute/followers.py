"""A worker's ranks after the first: child processes that run every plan in step with it.

Each computes the same logits and so samples the same tokens, and none answers once it has loaded.
Their pools are allocated here and mapped there, so that one process can lend and fill them all.
A step's last collective follows every rank's last write of KV. If any process dies, all do.
"""

import logging
import mmap
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from baton.engine.compute.rank import Rank, new_pool
from baton.engine.models.peers import meet
from baton.engine.models.sharding import Share
from baton.engine.plan import PendingStep, StepPlan, TokenMask
from baton.protocol.errors import UserError

log = logging.getLogger(__name__)


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    pipe: Connection
    memory: int  # a file in memory, for a pool on the CPU


class Followers:
    """Once all ranks have started, this is the worker's runner."""

    def __init__(self, first: Rank, shares: list[Share], gpu_share: float) -> None:
        self._first, self._closing = first, False
        self._children: list[_Child] = []
        if shares:
            self._meeting = os.memfd_create("baton-ranks")  # no kill can leave it behind
        for share in shares:
            (ours, theirs), memory = Pipe(), os.memfd_create("baton-kv")
            files = theirs.fileno(), memory, self._meeting
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, files)],
                stdin=subprocess.PIPE,
                pass_fds=files,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for this process, which drains first
            )
            theirs.close()
            self._children.append(_Child(process, ours, memory))
            ours.send((first.spec, first.settings, share, gpu_share))

    def answers(self) -> list[Any]:
        """What each rank's current stage of loading came to."""
        try:
            answers = [child.pipe.recv() for child in self._children]
        except (EOFError, ConnectionError):
            raise RuntimeError("a rank's process ended while it was loading") from None
        for answer in answers:
            if isinstance(answer, UserError):
                raise answer
        return answers

    def meet(self) -> None:
        """Wait until all have loaded. From then on collectives could hang, so deaths are fatal."""
        self.answers()
        for child in self._children:
            threading.Thread(target=self._die_with, args=(child,), daemon=True).start()
        if self._children:
            self._tell(None)
            meet(self._first.share, self._first.device, self._meeting)

    def give_pools(self, blocks: int) -> list[Tensor]:
        pools, block_bytes = [], self._first.runners[0].block_bytes
        for rank, child in enumerate(self._children, 1):
            if self._first.on_gpu:
                pools.append(new_pool(blocks, block_bytes, torch.device("cuda", rank)))
                child.pipe.send(reduce_tensor(pools[-1]))
            else:
                os.ftruncate(child.memory, blocks * block_bytes)
                pools.append(_mapped(child.memory, block_bytes))
                child.pipe.send(None)
        return pools

    def forward(self, plan: StepPlan) -> None:
        self._tell(plan)
        self._first.runners[0].forward(plan)

    def sample(self, masks: Mapping[int, TokenMask]) -> PendingStep:
        self._tell(dict(masks))
        return self._first.runners[0].sample(masks)

    def close(self) -> None:
        self._closing = True
        children, self._children = self._children, []
        if children and dist.is_initialized():
            dist.distributed_c10d._abort_process_group()  # an orderly end would wait for the others
        for child in children:
            with child.process, child.pipe:
                child.process.kill()
            os.close(child.memory)
        if children:
            os.close(self._meeting)

    def _tell(self, message: object) -> None:
        data = pickle.dumps(message)
        for child in self._children:
            child.pipe.send_bytes(data)

    def _die_with(self, child: _Child) -> None:
        status = child.process.wait()
        if not self._closing:
            log.critical("a rank's process ended with status %s, so this worker ends", status)
            os._exit(1)


def _mapped(memory: int, block_bytes: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8).view(-1, block_bytes)


def _follow(pipe: Connection, memory: int, meeting: int) -> None:
    spec, settings, share, gpu_share = pipe.recv()
    rank = Rank(spec, settings, share, gpu_share)
    with rank.budget.explain_exhaustion():
        rank.load(progress=lambda text: None)
        pipe.send(None)
        pipe.recv()
        meet(share, rank.device, meeting)
        pipe.send(rank.count_blocks())
        (runner,), shared = rank.runners, pipe.recv()
        rank.start(shared[0](*shared[1]) if shared else _mapped(memory, runner.block_bytes))
    pipe.send(None)
    while True:
        runner.forward(pipe.recv())
        runner.sample(pipe.recv())


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written: it returns when the parent has gone
    os._exit(1)


def _main(pipe: Connection, memory: int, meeting: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        try:
            _follow(pipe, memory, meeting)
        except UserError as error:
            pipe.send(error)
    _die_with_parent()


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])), *map(int, sys.argv[2:]))
