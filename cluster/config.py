"""Settings from their sources. Later ones win: defaults, a YAML file, `BATON_*`, flags, `--set`."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from baton.protocol.errors import UserError
from baton.protocol.settings import Settings


def walk(section: type[BaseModel] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted name."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from walk(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


_FIELDS = dict(walk())
_VARIABLES = {"BATON_" + key.upper().replace(".", "__"): key for key in _FIELDS}


def load_settings(
    config: Path | None,
    environment: Mapping[str, str],
    flags: Mapping[str, Any],
    assignments: Sequence[str],
) -> Settings:
    values = dict(_from_file(config)) if config else {}
    values.update(_from_environment(environment))
    values.update((key, value) for key, value in flags.items() if value is not None)
    values.update(_from_assignment(assignment) for assignment in assignments)
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as invalid:
        raise UserError("\n".join(_explain(error) for error in invalid.errors())) from None


class _EachKeyOnce(yaml.SafeLoader):
    """PyYAML would keep only the last of two sections with one name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(f"{key.value} is given again on line {key.start_mark.line + 1}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _from_file(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        tree = yaml.load(path.read_bytes(), _EachKeyOnce)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} must hold settings by name, such as `prefill: 2`.")
    return _flatten(tree or {}, "", path)


def _flatten(tree: dict[Any, Any], prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict | None) and any(k.startswith(f"{key}.") for k in _FIELDS):
            yield from _flatten(value or {}, f"{key}.", path)
        else:
            yield _known(key, f"in {path}"), value


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Kubernetes names variables after Services, so only near misses count as mistakes."""
    for name, text in environment.items():
        if name in _VARIABLES:
            if text:
                yield _VARIABLES[name], _parse(_VARIABLES[name], text)
        elif name.startswith("BATON_"):
            cutoff = 0 if "__" in name else 0.95
            if near := difflib.get_close_matches(name, _VARIABLES, 1, cutoff):
                raise UserError(f"Unknown setting {name}. Did you mean {near[0]}?")


def _from_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, such as kv.block_size=16, not {assignment!r}.")
    key = _known(key.strip(), "in --set")
    return key, _parse(key, text)


def _parse(key: str, text: str) -> Any:
    """Text stays text, for the field's own type to read, unless the field holds a collection."""
    if isinstance(_FIELDS[key].get_default(call_default_factory=True), dict | list | tuple):
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            return text
    return None if text == "null" else text


def _known(key: str, where: str) -> str:
    if key in _FIELDS:
        return key
    related = [name for name in _FIELDS if key in name.split(".")]
    near = related or difflib.get_close_matches(key, _FIELDS, 1, 0.5)
    hint = f"Did you mean {' or '.join(near)}?" if near else "docs/settings.md lists them all."
    raise UserError(f"Unknown setting {key!r} {where}. {hint}")


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "string_type":
        message += "; put it in quotes"
    if key in _FIELDS and "Secret" not in str(_FIELDS[key].annotation):
        return f"Bad setting {key}={error['input']!r}: {message}"
    return f"Bad setting {key}: {message}" if key else message
