"""The served model, resolved once at start so that every process loads the same thing."""

from pathlib import Path
from typing import Any

from msgspec import Struct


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
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "*.jinja", "*.txt", "*.model"]
        if weights and not self.random_weights:
            patterns.append("model*.safetensors")
        return Path(snapshot_download(self.source, revision=self.revision, allow_patterns=patterns))
