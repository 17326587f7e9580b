"""The forward pass that every family shares, built from an `Architecture` and its weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.engine.models.architecture import Architecture, Layer, Mixture, Rope
from baton.engine.models.rotary import rotary_table
from baton.engine.models.weights import Weights
from baton.kernels.attention import Attend, Heads, plan_attention
from baton.kernels.batch import Batch
from baton.kernels.linear import linear
from baton.kernels.moe import mixture
from baton.kernels.weights import Experts, Linear, Norm, pack, pack_each


@dataclass(frozen=True, slots=True)
class _Scope:
    """The tensors whose names start with `prefix`."""

    model: Architecture
    weights: Weights
    prefix: str

    def at(self, name: str) -> "_Scope":
        return _Scope(self.model, self.weights, f"{self.prefix}{name}.")

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.weights.take(f"{self.prefix}{name}.weight", width), self.model.norm_eps)

    def matrix(
        self, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Several projections of one input as one packed weight, and its bias."""

        def stack(kind: str, *shape: int) -> Tensor:
            rows = {f"{self.prefix}{name}.{kind}": size for name, size in outputs.items()}
            return self.weights.stack(rows, *shape)

        return pack(stack("weight", inputs)), stack("bias") if bias else None


class _Attention:
    def __init__(self, scope: _Scope, norm: Norm) -> None:
        model, dim = scope.model, scope.model.head_dim
        q, kv = model.heads * dim, model.kv_heads * dim
        qkv = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self._qkv = Linear(*scope.matrix(qkv, model.hidden, model.qkv_bias), norm=norm)
        self._norms = [scope.norm(name, dim) for name in ("q_norm", "k_norm") if model.qk_norm]
        self._output = Linear(
            *scope.matrix({"o_proj": model.hidden}, q, model.output_bias),
            scale=model.residual_scale,
        )

    def __call__(self, x: Tensor, attend: Attend, index: int) -> None:
        linear(attend(linear(x, self._qkv), index, *self._norms), self._output, add_to=x)


class _Mlp:
    def __init__(self, scope: _Scope, norm: Norm) -> None:
        model, width = scope.model, scope.model.mlp_width
        gate_up = scope.matrix({"gate_proj": width, "up_proj": width}, model.hidden, model.mlp_bias)
        down = scope.matrix({"down_proj": model.hidden}, width, model.mlp_bias)
        self._gate_up = Linear(*gate_up, norm=norm, activation="silu")
        self._down = Linear(*down, scale=model.residual_scale)

    def __call__(self, x: Tensor, batch: Batch) -> None:
        linear(linear(x, self._gate_up), self._down, add_to=x)


class _SparseMlp:
    def __init__(self, scope: _Scope, norm: Norm, shape: Mixture) -> None:
        hidden, weights, prefix = scope.model.hidden, scope.weights, f"{scope.prefix}experts"
        gate_up = weights.empty(shape.count, 2 * shape.width, hidden)
        down = weights.empty(shape.count, hidden, shape.width)
        if weights.stored(f"{prefix}.0.down_proj.weight"):
            for index in range(shape.count):
                parts = (*gate_up[index].chunk(2), down[index])
                for name, part in zip(("gate", "up", "down"), parts, strict=True):
                    weights.fill(f"{prefix}.{index}.{name}_proj.weight", part)
        else:
            weights.fill(f"{prefix}.gate_up_proj", gate_up)
            weights.fill(f"{prefix}.down_proj", down)
        self._experts = Experts(
            norm,
            scope.matrix({"gate": shape.count}, hidden, False)[0],
            pack_each(gate_up),
            pack_each(down),
            shape.per_token,
            shape.normalize,
            scale=scope.model.residual_scale,
        )

    def __call__(self, x: Tensor, batch: Batch) -> None:
        mixture(x, self._experts, batch.owners, add_to=x)


class _Block:
    def __init__(self, scope: _Scope, layer: Layer) -> None:
        self.kind = layer
        before_attention = scope.norm("input_layernorm", scope.model.hidden)
        before_mlp = scope.norm("post_attention_layernorm", scope.model.hidden)
        self.attention = _Attention(scope.at("self_attn"), before_attention)
        self.mlp = (
            _SparseMlp(scope.at("mlp"), before_mlp, layer.mixture)
            if layer.mixture
            else _Mlp(scope.at("mlp"), before_mlp)
        )


class Transformer:
    """`vocab_size` may differ from the checkpoint's, so that a draft model matches its target."""

    def __init__(
        self, model: Architecture, weights: Weights, context_len: int, vocab_size: int
    ) -> None:
        self.architecture, self.vocab_size = model, vocab_size
        self.device, self.dtype = weights.device, weights.dtype
        scope = _Scope(model, weights, "model.")

        def vocabulary(name: str) -> Tensor:
            matrix = weights.take(name, model.vocab_size, model.hidden)
            extra = vocab_size - model.vocab_size
            return F.pad(matrix, (0, 0, 0, extra)) if extra else matrix

        head = self._embedding = vocabulary("model.embed_tokens.weight")
        if not model.tied_embeddings or weights.stored("lm_head.weight"):
            head = vocabulary("lm_head.weight")
        self._head = Linear(
            pack(head), norm=scope.norm("norm", model.hidden), scale=model.logit_scale
        )
        self._blocks = [
            _Block(scope.at(f"layers.{index}"), layer) for index, layer in enumerate(model.layers)
        ]
        weights.check_all_used()
        self._heads: dict[tuple[Rope, int | None], Heads] = {}
        for rope, window in dict.fromkeys((layer.rope, layer.window) for layer in model.layers):
            table = rotary_table(rope, model.head_dim, context_len, self.device)
            self._heads[rope, window] = Heads(model.heads, model.attention_scale, table, window)

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        """One block of KV: [kv_head, layer, K|V, token, dim]."""
        model = self.architecture
        return model.kv_heads, len(model.layers), 2, block_size, model.head_dim

    def forward(
        self, batch: Batch, cache: Tensor, block_table: Tensor, x: Tensor, *, brief: bool = False
    ) -> None:
        """Write the batch's KV, and its hidden states to `x` [tokens, hidden].

        A `brief` pass runs one layer of each kind, which is enough to meet every kernel.
        """
        torch.index_select(self._embedding, 0, batch.token_ids, out=x)
        if self.architecture.embedding_scale != 1:
            x *= self.architecture.embedding_scale
        attend = {
            kind: plan_attention(batch, cache, block_table, heads)
            for kind, heads in self._heads.items()
        }
        layers = self.architecture.layers
        for index in map(layers.index, dict.fromkeys(layers)) if brief else range(len(layers)):
            block = self._blocks[index]
            block.attention(x, attend[block.kind.rope, block.kind.window], index)
            block.mlp(x, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._head)
