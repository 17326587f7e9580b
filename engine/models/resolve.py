"""Turns a hub name or a folder into a `ModelSpec`, or refuses it, before any worker starts."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from baton.engine.models.config import convert, read_json
from baton.engine.models.families import read_architecture
from baton.protocol.errors import UserError
from baton.protocol.model import ModelSpec, download

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DIGESTED_WEIGHT_BYTES = 64 << 20
_SAMPLING_DEFAULTS = {
    "temperature": Annotated[float, msgspec.Meta(ge=0)],
    "top_k": Annotated[int, msgspec.Meta(ge=0)],
    "top_p": Annotated[float, msgspec.Meta(gt=0, le=1)],
    "min_p": Annotated[float, msgspec.Meta(ge=0, le=1)],
    "repetition_penalty": Annotated[float, msgspec.Meta(gt=0)],
}


def resolve_model(name_or_dir: str, *, random_weights: bool) -> ModelSpec:
    """Pin `name`, `name@revision` or a folder. No weights are downloaded."""
    folder = Path(name_or_dir).expanduser()
    revision = None
    if name_or_dir and folder.is_dir():
        folder = folder.resolve()
        source = str(folder)
    elif folder.exists() or name_or_dir.startswith(("/", ".", "~")):
        raise UserError(f"the model {name_or_dir!r} is not a folder")
    else:
        source, _, wanted = name_or_dir.partition("@")
        folder = download(source, wanted or None, weights=False)
        revision = folder.name
    for needed in ("config.json", "tokenizer.json"):
        if not (folder / needed).is_file():
            raise UserError(f"the model {name_or_dir!r} has no {needed}")
    architecture = read_architecture(folder)
    if revision and not random_weights:
        _check_hub_weights(source, revision, folder)
    generation = read_json(folder / "config.json")
    if (folder / "generation_config.json").exists():
        stop = {"eos_token_id": generation.get("eos_token_id")}
        generation = stop | read_json(folder / "generation_config.json")
    return ModelSpec(
        name=name_or_dir,
        source=source,
        revision=revision,
        random_weights=random_weights,
        digest=digest(folder, revision, random_weights=random_weights),
        vocab_size=architecture.vocab_size,
        context_len=architecture.context_len,
        stop_token_ids=_stop_token_ids(generation, architecture.vocab_size),
        sampling_defaults=_sampling_defaults(generation),
    )


def resolve_draft(name_or_dir: str, target: ModelSpec) -> ModelSpec:
    """Resolve a model to draft for `target`. Each token id must mean the same to both."""
    draft = resolve_model(name_or_dir, random_weights=target.random_weights)
    if _vocabulary(draft) != _vocabulary(target):
        raise UserError(
            f"speculation.draft_model={name_or_dir} has a different tokenizer from {target.name}"
        )
    return draft


def weight_files(folder: Path) -> list[Path]:
    names = [_WEIGHTS]
    if not (folder / _WEIGHTS).exists() and (folder / _INDEX).exists():
        shards = convert("weight_map", read_json(folder / _INDEX).get("weight_map"), dict[str, str])
        names = sorted(set(shards.values()))
    for name in names:
        if not (folder / name).is_file():
            raise UserError(f"the model in {folder} has no {name}; Baton reads safetensors only")
    return [folder / name for name in names]


def digest(folder: Path, revision: str | None, *, random_weights: bool) -> str:
    """A commit names a hub model's weights. A folder's are sampled, evenly from every tensor."""
    hashed = hashlib.sha256(msgspec.json.encode(read_architecture(folder)))
    hashed.update((folder / "tokenizer.json").read_bytes())
    if random_weights or revision:
        hashed.update(b"random" if random_weights else str(revision).encode())
        return hashed.hexdigest()
    spans = {path: _tensor_spans(path) for path in weight_files(folder)}
    share = _DIGESTED_WEIGHT_BYTES // max(1, sum(map(len, spans.values())))
    for path, tensors in spans.items():
        with path.open("rb") as file:
            for name, start, size in tensors:
                taken = min(size, share)
                hashed.update(name.encode())
                hashed.update(os.pread(file.fileno(), taken, start + (size - taken) // 2))
    return hashed.hexdigest()


def _tensor_spans(path: Path) -> list[tuple[str, int, int]]:
    """Each tensor's name, and its offset and size in the file."""
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            data_start = 8 + int.from_bytes(file.read(8), "little")
            header = msgspec.json.decode(file.read(data_start - 8) if data_start <= size else b"")
        header.pop("__metadata__", None)
        offsets = sorted((*entry["data_offsets"], name) for name, entry in header.items())
        if data_start + offsets[-1][1] != size:
            raise ValueError("its size does not match its header")
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        msgspec.DecodeError,
    ) as error:
        raise UserError(f"{path} is not a whole safetensors file: {error}") from None
    return [(name, data_start + start, end - start) for start, end, name in offsets]


def _check_hub_weights(source: str, revision: str, folder: Path) -> None:
    if (folder / _WEIGHTS).exists() or (folder / _INDEX).exists():
        return
    from huggingface_hub import file_exists

    try:
        found = file_exists(source, _WEIGHTS, revision=revision)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise UserError(f"the weights of {source} are not in the cache: {error}") from None
    if not found:
        raise UserError(f"the model {source!r} has no {_WEIGHTS}; Baton reads safetensors only")


def _stop_token_ids(generation: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    given = convert("eos_token_id", generation.get("eos_token_id"), int | list[int] | None)
    ids = [given] if isinstance(given, int) else given or []
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        key: convert(key, generation[key], kind)
        for key, kind in _SAMPLING_DEFAULTS.items()
        if generation.get(key) is not None
    }
    return defaults | {"temperature": 0.0} if generation.get("do_sample") is False else defaults


def _vocabulary(spec: ModelSpec) -> tuple[object, dict[int, str]]:
    tokenizer = read_json(spec.folder(weights=False) / "tokenizer.json")
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    return tokenizer["model"]["vocab"], added
