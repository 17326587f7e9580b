"""The supported families: each turns its config into an `Architecture`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from baton.engine.models.architecture import Architecture, LatentHeads, Layer
from baton.engine.models.config import FULL, SLIDING, Config, Size, convert, read_json, require
from baton.protocol.errors import UserError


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


def _deepseek(config: Config, *, v3: bool) -> Architecture:
    config.require("moe_layer_freq", 1)
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    config.require("scoring_func", "sigmoid" if v3 else "softmax")
    config.require("topk_method", *(["noaux_tc"] if v3 else ["greedy", "group_limited_greedy"]))
    if not v3:
        config.require("norm_topk_prob", False)
        config.require("rope_interleave", True)
    grouped = v3 or config.get("topk_method", str, "greedy") != "greedy"
    experts = config.mixture(
        "moe_intermediate_size",
        normalize=config.flag("norm_topk_prob"),
        shared_width=config.size("moe_intermediate_size") * config.get("n_shared_experts", int, 0),
        scale=config.get("routed_scaling_factor", float, 1.0),
        sigmoid=v3,
        float32_router=True,
        groups=config.size("n_group") if grouped else 1,
        groups_per_token=config.size("topk_group") if grouped else 1,
    )
    group, spare = divmod(experts.count, experts.groups)
    if spare or group <= v3 or group * experts.groups_per_token < experts.per_token:
        raise UserError("the model's n_group and topk_group do not suit its number of experts")
    dense = config.get("first_k_dense_replace", int, 0)
    latent = LatentHeads(
        kv_rank=config.size("kv_lora_rank"),
        q_rank=config.get("q_lora_rank", Size | None),
        plain_dim=config.size("qk_nope_head_dim"),
        value_dim=config.size("v_head_dim"),
        interleaved=config.get("rope_interleave", bool, True),
    )
    rope, rotated = config.rope(), config.size("qk_rope_head_dim")
    predictors = range(config.depth, config.depth + config.get("num_nextn_predict_layers", int, 1))
    return config.architecture(
        config.layers(mixtures=[None if i < dense else experts for i in range(config.depth)]),
        latent=latent,
        kv_heads=1,
        head_dim=rotated,
        attention_scale=rope.yarn_gain(rope.mscale_all_dim) ** 2
        / (latent.plain_dim + rotated) ** 0.5,
        unused_prefixes=tuple(f"model.layers.{index}." for index in predictors if v3),
    )


_DEEPSEEK_V2_DEFAULTS = {"q_lora_rank": 1536, "n_shared_experts": 2}
_DEEPSEEK_V3_DEFAULTS = _DEEPSEEK_V2_DEFAULTS | {
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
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
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM", partial(_deepseek, v3=False), _DEEPSEEK_V2_DEFAULTS
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM", partial(_deepseek, v3=True), _DEEPSEEK_V3_DEFAULTS
    ),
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
