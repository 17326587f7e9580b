"""The jobs on a worker, and the news that their routers are owed.

Every job leaves through `end`, whatever its phase, so that is the one place where it lets go.
"""

import logging
from collections import defaultdict
from collections.abc import Callable

from baton.engine.memory import Memory
from baton.engine.sequence import Sequence
from baton.protocol.messages import Ending, Returned, ReturnReason, Update

log = logging.getLogger(__name__)


class Roster:
    def __init__(self, memory: Memory) -> None:
        self.jobs: dict[int, Sequence] = {}
        self.news: defaultdict[int, Update] = defaultdict(Update)  # by router, not yet sent
        self.on_end: list[Callable[[Sequence], None]] = []
        self._memory = memory

    def end(self, seq: Sequence, ending: Ending | None = None) -> None:
        if not seq.live:
            return
        self._retire(seq)
        del self.jobs[seq.job.id]
        if ending is not None:
            self.news[seq.router].endings.append(ending)
        for listener in self.on_end:
            listener(seq)

    def give_back(self, seq: Sequence, reason: ReturnReason) -> None:
        if seq.live:
            log.info("returned a job: %s", reason, extra={"request_id": seq.job.request_id})
            self.end(seq, Returned(seq.job.id, reason))

    def restart(self, seq: Sequence) -> Sequence:
        """Drop what `seq` holds, and return its replacement, which has yet to be prefilled."""
        self._retire(seq)
        self.jobs[seq.job.id] = replacement = seq.again()
        return replacement

    def _retire(self, seq: Sequence) -> None:
        seq.live = False
        self._memory.release(seq)
