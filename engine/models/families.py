"""The supported families: each turns its config into an `Architecture`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from baton.engine.models.architecture import Architecture
from baton.engine.models.config import Config, Size, read_json, require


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


class Family(NamedTuple):
    class_name: str  # as a config's `architectures` has it
    read: Callable[[Config], Architecture]
    defaults: dict[str, Any]  # transformers' own, where an absent key would not show in a shape


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, {}),
    "mistral": Family("MistralForCausalLM", _mistral, {"sliding_window": 4096}),
    "mixtral": Family("MixtralForCausalLM", _mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, {"sliding_window": 4096}),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, {"sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, {"sliding_window": 4096}),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, {}),
}


def read_architecture(folder: Path) -> Architecture:
    keys = read_json(folder / "config.json")
    require("model_type", keys.get("model_type"), list(FAMILIES))
    family = FAMILIES[keys["model_type"]]
    config = Config(keys, family.defaults)
    for name in config.get("architectures", list[str], []):
        require("architecture", name, (family.class_name,))
    return family.read(config)
