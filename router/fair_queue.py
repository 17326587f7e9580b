"""The order in which waiting requests go to workers.

Tenants take turns, by the prompt tokens that each has had. Priority orders one tenant's own
requests, so no client gains on the others by claiming a high one.
"""

from bisect import insort
from collections.abc import Iterator

from baton.router.request import Choice, Request


class FairQueue:
    def __init__(self) -> None:
        self.tokens = 0
        self._choices: dict[Request, list[Choice]] = {}
        self._lines: dict[bytes, list[Request]] = {}
        self._served: dict[bytes, int] = {}  # an entry for each tenant ever seen
        self._clock = 0  # what the last tenant to go had had; a newcomer starts from here

    def __len__(self) -> int:
        return len(self._choices)

    def __iter__(self) -> Iterator[Choice]:
        return (choice for choices in self._choices.values() for choice in choices)

    def push(self, request: Request, choices: list[Choice]) -> None:
        self._choices[request] = choices
        self.tokens += len(request.prompt)
        self._served[request.tenant] = max(self._served.get(request.tenant, 0), self._clock)
        insort(self._lines.setdefault(request.tenant, []), request, key=lambda r: -r.priority)

    def peek(self) -> list[Choice]:
        return self._choices[self._lines[min(self._lines, key=self._served.__getitem__)][0]]

    def serve(self, request: Request) -> None:
        self._clock = self._served[request.tenant]
        self._served[request.tenant] += len(request.prompt)
        self._remove(request)

    def discard(self, choice: Choice) -> None:
        choices = self._choices.get(choice.request, [])
        if choice in choices:
            choices.remove(choice)
            if not choices:
                self._remove(choice.request)

    def _remove(self, request: Request) -> None:
        del self._choices[request]
        self.tokens -= len(request.prompt)
        self._lines[request.tenant].remove(request)
        if not self._lines[request.tenant]:
            del self._lines[request.tenant]
