"""The served model, resolved once at start so that every process loads the same thing."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from baton.protocol.errors import UserError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "*.jinja",
]


class ModelSpec(Struct, frozen=True, kw_only=True):
    name: str  # as the user gave it, and as the API reports it
    source: str  # a hub name, or an absolute folder
    revision: str | None  # the hub commit; None for a folder
    random_weights: bool
    digest: str  # covers the weights, the tokenizer and the resolved config
    vocab_size: int  # of the output layer, which may be wider than the tokenizer
    context_len: int
    stop_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]  # from the generation config, by SamplingParams' names

    def folder(self, *, weights: bool) -> Path:
        """The model's files on this host, downloaded if need be."""
        if self.revision is None:
            return Path(self.source)
        return download(self.source, self.revision, weights=weights and not self.random_weights)


def download(name: str, revision: str | None, *, weights: bool) -> Path:
    """Bring a hub model into the cache, and return its folder, which is named by the commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    wanted = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
    try:
        with disable_progress_bars():
            folder = snapshot_download(name, revision=revision, allow_patterns=wanted)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        wanted_model = f"{name}@{revision}" if revision else name
        cause = " ".join(str(error).split())
        raise UserError(
            f"the model {wanted_model!r} is not a folder, and the hub did not supply it: {cause}"
        ) from None
    return Path(folder)
