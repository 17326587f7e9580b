"""Simulated time. Things happen in order of their times, and then in the order they were added."""

import heapq
from collections.abc import Callable
from itertools import count


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (max(time_s, self.now), next(self._order), action))

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        self.at(self.now + delay_s, action)

    def every(self, period_s: float, action: Callable[[], object]) -> None:
        def repeat() -> None:
            action()
            self.after(period_s, repeat)

        self.after(period_s, repeat)

    def run(self, until_s: float, done: Callable[[], bool] = lambda: False) -> bool:
        """Go on to `until_s`, or stop as soon as `done` holds. Say whether it does."""
        while not done():
            if not self._due or self._due[0][0] > until_s:
                self.now = max(self.now, until_s)
                return False
            self.now, _, action = heapq.heappop(self._due)
            action()
        return True
