"""The cluster's status for a person: as a table, and as progress while it changes."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from baton.protocol.errors import UserError
from baton.protocol.v1.admin_pb2 import ClusterStatus, WorkerStatus

log = logging.getLogger(__name__)

_STYLES = {"ready": "green", "unreachable": "red", "stalled": "red", "failed": "red"}


def render(status: ClusterStatus) -> Group:
    title = f"{status.model}: {status.prefill} prefill, {status.decode} decode"
    if status.autoscaler != "off":
        title += f", autoscaler {status.autoscaler}"
    table = Table(box=None, pad_edge=False)
    for heading in ("WORKER", "ROLE", "STATE", "NODE", "PID", "JOBS", "LEASES", "KV USED", "NOTE"):
        table.add_column(heading, no_wrap=heading != "NOTE")
    for row in status.workers:
        blocks = row.kv_blocks
        used = f"{blocks.in_use + blocks.leased}/{blocks.total}" if blocks.total else ""
        state = Text(row.state, _STYLES.get(row.state, "yellow"))
        cells = row.node, row.pid or "", row.requests, row.leases, used, _note(row)
        table.add_row(Text(row.id), row.role, state, *(Text(str(cell)) for cell in cells))
    problem = [Text(status.problem, "yellow")] if status.problem else []
    return Group(Text(title, "bold"), table, *problem)


def show(status: ClusterStatus) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 200  # cut no id short
    console.print(render(status))


def watch(fetch: Callable[[], ClusterStatus], every_s: float) -> None:
    """Until Ctrl-C, and through a router's restart."""
    with Live(render(fetch()), auto_refresh=False) as live, suppress(KeyboardInterrupt):
        while True:
            time.sleep(every_s)
            try:
                live.update(render(fetch()), refresh=True)
            except UserError as error:
                live.update(Text(str(error), "red"), refresh=True)


def _note(row: WorkerStatus) -> str:
    return ", ".join(filter(None, [row.note, "outdated" if row.outdated else ""]))


class Progress:
    """A live view on a terminal. Elsewhere, a line for each thing that changes."""

    def __init__(self, *, as_log: bool = False) -> None:
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, transient=True, redirect_stdout=False)
        self._animated = self._console.is_terminal and not as_log
        self._as_log = as_log
        self._spinner = Spinner("dots")
        self._began = time.monotonic()
        self._said: dict[str, str] = {}

    def __enter__(self) -> Self:
        if self._animated:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._animated:
            self._live.stop()

    def step(self, step: str) -> None:
        self._spinner.update(text=Text(step))
        self._live.update(self._spinner)
        self._say("step", step)

    def show(self, step: str, status: ClusterStatus) -> None:
        self._spinner.update(text=Text(f"{step} ({time.monotonic() - self._began:.0f} s)"))
        self._live.update(Group(self._spinner, render(status)))
        self._say("problem", status.problem)
        for row in status.workers:
            if row.state != "unreachable":  # as each is for a moment, until the router attaches
                note = f": {row.note}" if row.note else ""
                self._say(row.id + row.role, f"{row.id} ({row.role}) is {row.state}{note}")

    def _say(self, subject: str, line: str) -> None:
        if line and not self._animated and self._said.get(subject) != line:
            if self._as_log:
                log.info("%s", line)
            else:
                self._console.print(Text(line), soft_wrap=True)
        self._said[subject] = line
