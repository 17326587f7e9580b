"""The diagrams in the docs are drawn from the transition tables. Run this module to redraw them."""

import re
from pathlib import Path

from baton.kv_transfer import receive_leases, send_leases

PAGE = Path(__file__).parents[2] / "docs" / "leases.md"


def diagram(transitions):
    edges = [
        f"    {state} --> {target}: {cause.replace('_', ' ')}"
        for state, row in transitions.items()
        for cause, target in row.items()
    ]
    start = f"    [*] --> {next(iter(transitions))}"
    return "\n".join(["```mermaid", "stateDiagram-v2", start, *edges, "```"])


def redrawn():
    page = PAGE.read_text()
    for module in (send_leases, receive_leases):
        mark = f"<!-- {module.__name__.rpartition('.')[2]} -->"
        drawn = f"{mark}\n{diagram(module.TRANSITIONS)}\n<!-- end -->"
        page, count = re.subn(f"{mark}.*?<!-- end -->", drawn, page, flags=re.DOTALL)
        assert count == 1
    return page


def test_the_diagrams_match_the_tables():
    assert PAGE.read_text() == redrawn()


if __name__ == "__main__":
    PAGE.write_text(redrawn())
