"""Tiny random checkpoints of every family, and what transformers computes from a checkpoint.

The weights are scaled so that attention is sharp and outweighs the embedding: greedy output is
varied, and wrong KV anywhere in the context soon changes it.
"""

from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

VOCAB_SIZE = 523  # wider than the tokenizer, and a multiple of nothing
STOP_TOKEN = 2
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = """Baton serves one language model from two pools of workers. Prefill workers read prompts,
decode workers write tokens, and the cache of a prompt passes from one to the other. The quick brown
fox jumps over the lazy dog while seven small children count their marbles: 10, 25, 300 and 4096.
{"name": "weather", "arguments": {"city": "Zürich", "days": [1, 2], "metric": true, "note": null}}
What is the capital of France? system user assistant Hello, world! naïve café 你好世界 🙂"""

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": STOP_TOKEN,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.7},
}

# Each family's checkpoint turns on what is particular to it.
FAMILIES = {
    "llama": {
        "rope_parameters": _LLAMA3 | {"rope_theta": 5e4, "original_max_position_embeddings": 128}
    },
    "mistral": {"sliding_window": 37, "head_dim": 32},
    "qwen2": {"rope_parameters": _YARN | {"rope_theta": 1e4}, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
    },
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 37,
        "head_dim": 32,
        "query_pre_attn_scalar": 48,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "deepseek_v2": _DEEPSEEK
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "routed_scaling_factor": 1.5},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 48},
}


def save_checkpoint(folder, family="llama", *, seed=0, save_options=None, **config):
    """Save a float32 checkpoint with its tokenizer. `config` overrides the family's tiny shape."""
    config = AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | config)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in sorted(model.state_dict().items()):
        noise = torch.randn(tensor.shape, generator=generator)
        if "norm" in name:
            gain = 1.5 if "q_norm" in name or "k_norm" in name else 1.0
            if family == "gemma3_text":  # its norms are stored less one
                # Its large, tied embedding would otherwise have every token predict itself.
                gain = (noise.sign() if name == "model.norm.weight" else gain) - 1
            tensor.copy_(gain + 0.1 * noise)
        elif tensor.dim() == 1:
            tensor.copy_(0.2 * noise)
        else:
            tensor.copy_(noise * (2 / tensor.shape[-1]) ** 0.5)
    model.save_pretrained(folder, **save_options or {})
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


@cache
def tiny_tokenizer():
    """A byte-level BPE tokenizer of under 512 tokens, with a ChatML template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TEXT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def random_prompt(length, seed=0):
    """Ordinary token ids, valid for the tiny checkpoints and the real ones."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(20, 480, (length,), generator=generator).tolist()


class Reference:
    """transformers' answers for a folder or a hub name."""

    def __init__(self, model, dtype=torch.float32, device="cpu"):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        self.model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    @torch.inference_mode()
    def greedy(self, prompt, max_tokens, stop_token_ids=()):
        """The output, with the stop token that ended it. By default no token stops it."""
        ids = torch.tensor([prompt], device=self.model.device)
        tokens = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            eos_token_id=list(stop_token_ids) or None,
        )
        return tokens[0, len(prompt) :].tolist()

    @torch.inference_mode()
    def logprobs(self, tokens):
        """Row `i` is the log-distribution of the token that follows `tokens[: i + 1]`."""
        logits = self.model(torch.tensor([tokens], device=self.model.device)).logits[0]
        return logits.float().log_softmax(-1).cpu()
