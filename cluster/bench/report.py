"""What `bench` and `plan` show while they run, and after."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.cluster.bench.outcome import Spread, Summary
from baton.protocol.errors import UserError

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_HEADINGS = (
    "prompt\ntok/s",
    "output\ntok/s",
    "cached",
    "first token\np50/p99 ms",
    "gap\np50/p99 ms",
    "within\ntargets",
)


def check_plot_path(path: Path | None) -> None:
    """Before the run, whose results a wrong name would waste."""
    if path is None:
        return
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise UserError(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}, not {path.name!r}")
    if not path.parent.is_dir():
        raise UserError(f"cannot write the plot: there is no folder {path.parent}")


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields what to call after each request. Off a terminal it prints only the title."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(Text(f"{title}: {total:,} requests"), soft_wrap=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,  # drawing holds up the reader for a millisecond
        disable=not console.is_terminal,
    ) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))


def print_table(heading: str, summaries: Mapping[str, Summary]) -> None:
    table = Table(heading, box=None, pad_edge=False)
    for name in _HEADINGS:
        table.add_column(name, justify="right")
    for name, it in summaries.items():
        table.add_row(
            Text(name),
            f"{it.prompt_tokens_per_s:,.0f}",
            f"{it.output_tokens_per_s:,.0f}",
            f"{it.cached_share:.1%}",
            _middle_and_tail(it.first_token_ms, 0),
            _middle_and_tail(it.gap_ms, 1),
            Text(f"{it.good_share:.1%}", "green" if it.met else "red"),
        )
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    for name, it in summaries.items():
        if it.merged:
            print(f"{name}: {it.merged} replies missed by having under 9 chunks for 10 tokens.")
        for message, count in list(it.errors.items())[:3]:
            print(f"{name}: {count} of {sum(it.errors.values())} failures: {message}")


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _middle_and_tail(spread: Spread | None, digits: int) -> str:
    return f"{spread.p50:.{digits}f}/{spread.p99:.{digits}f}" if spread else "-"
