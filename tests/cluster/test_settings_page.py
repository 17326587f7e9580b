"""docs/settings.md is generated: `python -m tests.cluster.test_settings_page`."""

import json
from pathlib import Path

from pydantic_core import to_jsonable_python

from baton.cluster.config import walk

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

<!-- Generated from protocol/settings/ by `python -m tests.cluster.test_settings_page`. -->

Each source overrides those above it:

| Source | Example |
| --- | --- |
| A YAML file, nested or with dotted names | `--config baton.yaml`, holding `kv: {block_size: 32}` |
| The environment, with `__` for each dot | `BATON_KV__BLOCK_SIZE=32` |
| A flag, for the settings that have one | `--http-port 8080` |
| `--set`, as often as needed | `--set kv.block_size=32` |

Outside YAML, `null` unsets a setting, and a mapping is written `{h200: 1}`. An unknown name or a
bad value stops the command before anything starts. Keys are not settings: they come from
`BATON_API_KEY` and `BATON_ADMIN_KEY`, or from the files under `access`.
"""


def render():
    sections = {}
    for name, field in walk():
        default = to_jsonable_python(field.get_default(call_default_factory=True))
        shown = "" if default in (None, "") else f"`{json.dumps(default).strip(chr(34))}`"
        about = " ".join(field.description.split()).replace("|", "\\|")
        if choices := [
            arg for arg in getattr(field.annotation, "__args__", ()) if isinstance(arg, str)
        ]:
            about += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        rows = sections.setdefault(name.rpartition(".")[0] or "General", [])
        rows.append(f"| `{name}` | {shown} | {about} |\n")
    head = "| Setting | Default | Meaning |\n| --- | --- | --- |\n"
    tables = (f"\n## {title}\n\n{head}{''.join(rows)}" for title, rows in sorted(sections.items()))
    return INTRODUCTION + "".join(tables)


def test_every_setting_is_described():
    assert [name for name, field in walk() if not field.description] == []


def test_the_page_is_current():
    assert PAGE.read_text() == render(), "run: python -m tests.cluster.test_settings_page"


if __name__ == "__main__":
    PAGE.write_text(render())
