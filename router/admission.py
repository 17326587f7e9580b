"""Decides at once whether a request may wait for its first token. Once in, it is never put out.

An API key is let in while it holds less than the room that is left. So one key alone fills half,
busy keys settle at equal shares, and there is always room for a key that has nothing waiting.
"""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from baton.router.errors import Fault, RequestError

_PRIORITY_FACTOR = 3  # a priority above 0 counts the room as this much larger; below 0, smaller
_MAX_RETRY_S = 30


@dataclass(slots=True)
class Ticket:
    tenant: bytes
    places: int


class Admission:
    def __init__(self, max_waiting: int) -> None:
        self.waiting = 0
        self.recent_wait_s = 0.0
        self._max_waiting = max_waiting
        self._held: Counter[bytes] = Counter()

    def admit(self, tenant: bytes, choices: int, priority: int, workers: int) -> Ticket:
        room = self._max_waiting * max(1, workers) - self.waiting
        if self._held[tenant] >= room * _PRIORITY_FACTOR ** ((priority > 0) - (priority < 0)):
            retry_s = min(max(1, ceil(self.recent_wait_s / 2)), _MAX_RETRY_S)
            message = f"too many requests are waiting; try again in {retry_s} s"
            raise RequestError(message, Fault.OVERLOADED, retry_after_s=retry_s)
        self._held[tenant] += choices
        self.waiting += choices
        return Ticket(tenant, choices)

    def release(self, ticket: Ticket, places: int) -> None:
        ticket.places -= places
        self._held[ticket.tenant] -= places
        self.waiting -= places
