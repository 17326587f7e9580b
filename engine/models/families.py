"""The supported families: each turns its config into an `Architecture`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from baton.engine.models.architecture import Architecture, Layer
from baton.engine.models.config import FULL, SLIDING, Config, Size, convert, read_json, require


def _llama(config: Config) -> Architecture:
    bias = config.flag("attention_bias")
    return config.architecture(
        config.layers(), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias")
    )


def _mistral_windows(config: Config) -> list[int | None]:
    return config.windows([config.get("sliding_window", Size | None) is not None] * config.depth)


def _mistral(config: Config) -> Architecture:
    return config.architecture(config.layers(_mistral_windows(config)))


def _mixtral(config: Config) -> Architecture:
    experts = config.mixture("intermediate_size", normalize=True)
    return config.architecture(config.layers(_mistral_windows(config), [experts] * config.depth))


def _qwen_windows(config: Config, first_sliding: int) -> list[int | None]:
    if not config.flag("use_sliding_window") or not config.get("sliding_window", Size | None):
        return [None] * config.depth
    return config.windows([index >= first_sliding for index in range(config.depth)])


def _qwen2(config: Config) -> Architecture:
    windows = _qwen_windows(config, config.get("max_window_layers", int, 28))
    return config.architecture(config.layers(windows), qkv_bias=True)


def _qwen3(config: Config) -> Architecture:
    windows = _qwen_windows(config, config.get("max_window_layers", int, 28))
    bias = config.flag("attention_bias")
    return config.architecture(
        config.layers(windows), qk_norm=True, qkv_bias=bias, output_bias=bias
    )


def _qwen3_moe(config: Config) -> Architecture:
    experts = config.mixture("moe_intermediate_size", normalize=config.flag("norm_topk_prob"))
    dense, step = (
        config.get("mlp_only_layers", list[int], []),
        config.size("decoder_sparse_step", 1),
    )
    mlps = [None if i in dense or (i + 1) % step else experts for i in range(config.depth)]
    bias = config.flag("attention_bias")
    return config.architecture(
        config.layers(_qwen_windows(config, 0), mlps), qk_norm=True, qkv_bias=bias, output_bias=bias
    )


def _granite_moe(config: Config) -> Architecture:
    experts = config.mixture("intermediate_size", normalize=True)
    bias = config.flag("attention_bias")
    return config.architecture(
        config.layers(mixtures=[experts] * config.depth),
        qkv_bias=bias,
        output_bias=bias,
        attention_scale=config.get("attention_multiplier", float, 1.0),
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        residual_scale=config.get("residual_multiplier", float, 1.0),
        logit_scale=1 / config.get("logits_scaling", float, 1.0),
    )


def _gemma3(config: Config) -> Architecture:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    period = config.size("sliding_window_pattern", 6)
    windows = config.windows([(index + 1) % period > 0 for index in range(config.depth)])
    by_kind = config.get("rope_parameters", dict[str, dict[str, Any]], {})
    far = config.rope(by_kind.get(FULL, {}) | config.get("rope_scaling", dict, {}))
    near = config.rope(by_kind.get(SLIDING, {}), "rope_local_base_freq")
    bias = config.flag("attention_bias")
    return config.architecture(
        tuple(Layer(rope=near if each else far, window=each, mixture=None) for each in windows),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        activation="gelu_tanh",
        output_norms=True,
        norms_from_one=True,
        attention_scale=config.get("query_pre_attn_scalar", float) ** -0.5,
        embedding_scale=config.size("hidden_size") ** 0.5,
        unused_prefixes=tuple(
            root + part
            for root in ("", "model.")
            for part in ("vision_tower.", "multi_modal_projector.")
        ),
    )


_GEMMA3_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
}


class Family(NamedTuple):
    class_name: str  # as a config's `architectures` has it
    read: Callable[[Config], Architecture]
    defaults: dict[str, Any]  # transformers' own, for keys that checkpoints leave out


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, {}),
    "mistral": Family("MistralForCausalLM", _mistral, {"sliding_window": 4096}),
    "mixtral": Family("MixtralForCausalLM", _mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, {"sliding_window": 4096}),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, {"sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, {"sliding_window": 4096}),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, {}),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3, _GEMMA3_DEFAULTS),
    "gemma3": Family("Gemma3ForConditionalGeneration", _gemma3, _GEMMA3_DEFAULTS),
}


def read_architecture(folder: Path) -> Architecture:
    keys = read_json(folder / "config.json")
    require("model_type", keys.get("model_type"), list(FAMILIES))
    family = FAMILIES[keys["model_type"]]
    for name in convert("architectures", keys.get("architectures") or [], list[str]):
        require("architecture", name, (family.class_name,))
    text = convert("text_config", keys.get("text_config") or {}, dict)  # of a model that also sees
    return family.read(
        Config(keys | {k: v for k, v in text.items() if v is not None}, family.defaults)
    )
