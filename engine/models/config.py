"""Reads `config.json` as transformers would, without the seconds that importing it takes.

A feature that the forward pass lacks is refused here by name, so that no model runs wrongly.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from baton.engine.models.architecture import Architecture, Layer, Mixture, Rope
from baton.protocol.errors import UserError

Size = Annotated[int, msgspec.Meta(gt=0)]
FULL, SLIDING = "full_attention", "sliding_attention"

# Keys that change a model's output in any family, and the values but null that Baton has.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "partial_rotary_factor": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
    "is_causal": (True,),
}
_FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def require(key: str, value: object, implemented: Sequence[object]) -> None:
    if value not in implemented:
        choices = ", ".join(str(choice) for choice in implemented if choice is not None)
        raise UserError(
            f"the model's {key} is {value!r}, which Baton does not implement"
            + (f" (it has {choices})" if choices else "")
        )


def convert(key: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"the model's {key} is {value!r}: {error}") from None


class Config:
    """The keys of a `config.json`, over the defaults of its family."""

    def __init__(self, keys: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._keys = defaults | keys
        for key, implemented in _IMPLEMENTED.items():
            self.require(key, *implemented)
        self.depth = self.size("num_hidden_layers")

    def get(self, key: str, kind: Any, default: object = None) -> Any:
        """The key's value, which must be a `kind`. A null counts as absent."""
        value = self._keys.get(key)
        return convert(key, default if value is None else value, kind)

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.get(key, Size, default))

    def flag(self, key: str) -> bool:
        return bool(self.get(key, bool, False))

    def require(self, key: str, *implemented: object) -> None:
        require(key, self._keys.get(key), (None, *implemented))

    def rope(self, parameters: dict[str, Any] | None = None, theta_key: str = "rope_theta") -> Rope:
        """`parameters`, or else the model's only ones, completed from the older top-level keys."""
        if parameters is None:
            parameters = self.get("rope_scaling", dict, {}) or self.get("rope_parameters", dict, {})
        given = {key: value for key, value in parameters.items() if value is not None}
        positions = self.size("max_position_embeddings")
        original = "original_max_position_embeddings"
        given.setdefault("rope_type", given.pop("type", "default"))
        given.setdefault("rope_theta", self.get(theta_key, float, 1e4))
        given[original] = self.size(original, given.get(original, positions))
        require("rope_type", given["rope_type"], _ROPE_TYPES)
        require("partial_rotary_factor", given.pop("partial_rotary_factor", 1), (1,))
        if given["rope_type"] == "yarn":
            given.setdefault("factor", positions / given[original])
        if given["rope_type"] != "default":
            convert("RoPE factor", given.get("factor"), Annotated[float, msgspec.Meta(gt=0)])
        for key in given.keys() - Rope.__struct_fields__:
            require(f"RoPE parameter {key}", given[key], ())
        rope: Rope = convert("rope_parameters", given, Rope)
        return rope

    def windows(self, sliding: Sequence[bool]) -> list[int | None]:
        """Each layer's window: by `layer_types` if the config has them, else by `sliding`."""
        kinds = self.get("layer_types", list[str], [SLIDING if s else FULL for s in sliding])
        require("number of layer_types", len(kinds), (self.depth,))
        for kind in kinds:
            require("layer type", kind, (FULL, SLIDING))
        return [self.size("sliding_window") if kind == SLIDING else None for kind in kinds]

    def mixture(self, width_key: str, **particular: Any) -> Mixture:
        spellings = ("num_local_experts", "n_routed_experts")
        count = self.size(next((key for key in spellings if self._keys.get(key)), "num_experts"))
        per_token = self.get("num_experts_per_tok", Annotated[int, msgspec.Meta(gt=0, le=count)])
        width = self.size(width_key)
        return Mixture(count=count, per_token=per_token, width=width, **particular)

    def layers(
        self, windows: Sequence[int | None] = (), mixtures: Sequence[Mixture | None] = ()
    ) -> tuple[Layer, ...]:
        """Layers that share one RoPE. By default they are dense and see their whole context."""
        rope, plain = self.rope(), [None] * self.depth
        return tuple(
            Layer(rope=rope, window=window, mixture=sparse)
            for window, sparse in zip(windows or plain, mixtures or plain, strict=True)
        )

    def architecture(self, layers: tuple[Layer, ...], **particular: Any) -> Architecture:
        """What every family states in the same way, with what is `particular` to one."""
        if "activation" not in particular:
            self.require("hidden_act", "silu", "swish")
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        head_dim = self.size("head_dim", hidden // heads)
        if heads % kv_heads or head_dim % 2:
            raise UserError(
                f"the model's {heads} attention heads must be a multiple of its {kv_heads} "
                f"num_key_value_heads, and its head_dim of {head_dim} must be even"
            )
        context_len, rope = self.size("max_position_embeddings"), layers[-1].rope
        if rope.rope_type == "yarn":  # often added to a config whose stated limit is left as it was
            context_len = max(context_len, int(rope.original_max_position_embeddings * rope.factor))
        shared: dict[str, Any] = {
            "vocab_size": self.size("vocab_size"),
            "context_len": context_len,
            "dtype": self.get("dtype", str, self.get("torch_dtype", str, "bfloat16")),
            "fp8": self._is_fp8(),
            "hidden": hidden,
            "mlp_width": self.size("intermediate_size"),
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "norm_eps": self.get("rms_norm_eps", float, 1e-6),
            "tied_embeddings": self.flag("tie_word_embeddings"),
            "attention_scale": head_dim**-0.5,
        }
        return Architecture(layers=layers, **shared | particular)

    def _is_fp8(self) -> bool:
        quantization = self.get("quantization_config", dict, {})
        if quantization:
            given = {"activation_scheme": "dynamic", "fmt": "e4m3"} | quantization
            for key, implemented in _FP8.items():
                require(f"quantization_config.{key}", given.get(key), (implemented,))
        return bool(quantization)
