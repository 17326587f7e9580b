"""The forward pass that every family shares, built from an `Architecture` and its weights."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.engine.models.architecture import Architecture, Layer, Rope
from baton.engine.models.layers import Attention, LatentAttention, Mlp, SparseMlp
from baton.engine.models.peers import joined, summed
from baton.engine.models.rotary import rotary_table
from baton.engine.models.scope import Scope
from baton.engine.models.sharding import Share
from baton.engine.models.weights import Span, Weights
from baton.kernels.attention import Attend, plan_attention
from baton.kernels.batch import Batch
from baton.kernels.cache import stored_width
from baton.kernels.linear import linear, rms_norm
from baton.kernels.weights import Heads, Linear, Norm, pack


class _Block:
    def __init__(self, scope: Scope, layer: Layer, index: int) -> None:
        model, self._share = scope.model, scope.share
        norm = partial(scope.norm, width=model.hidden)
        before_mlp = norm("post_attention_layernorm")
        self._after_attention = self._after_mlp = None
        if model.output_norms:
            self._after_attention, before_mlp = before_mlp, norm("pre_feedforward_layernorm")
            self._after_mlp = norm("post_feedforward_layernorm")
        attention = scope.at("self_attn"), norm("input_layernorm"), index
        self._attention = (
            LatentAttention(*attention, model.latent) if model.latent else Attention(*attention)
        )
        self._mlp = (
            SparseMlp(scope.at("mlp"), before_mlp, layer.mixture)
            if layer.mixture
            else Mlp(scope.at("mlp"), before_mlp, model.mlp_width)
        )

    def __call__(self, x: Tensor, attend: Attend, owners: Tensor) -> None:
        self._add(x, partial(self._attention, x, attend), self._after_attention)
        self._add(x, partial(self._mlp, x, owners), self._after_mlp)

    def _add(self, x: Tensor, part: Callable[[Tensor | None], Tensor], norm: Norm | None) -> None:
        if norm is None and self._share.ranks == 1:
            part(x)
            return
        y = summed(part(None), self._share)
        if norm is None:
            x += y
        else:
            rms_norm(y, norm, add_to=x)


class Transformer:
    """`vocab_size` may differ from the checkpoint's, so that a draft model matches its target."""

    def __init__(
        self, model: Architecture, weights: Weights, share: Share, context_len: int, vocab_size: int
    ) -> None:
        self.architecture, self.share, self.vocab_size = model, share, vocab_size
        self.device, self.dtype = weights.device, weights.dtype
        self._own_ids = share.of(share.ranks, -(-vocab_size // share.ranks))
        scope = Scope(model, weights, share, "model.")
        head = self._embedding = self._vocabulary(weights, "model.embed_tokens.weight")
        if not model.tied_embeddings or weights.stored("lm_head.weight"):
            head = self._vocabulary(weights, "lm_head.weight")
        norm = scope.norm("norm", model.hidden)
        self._head = Linear(pack(head), norm=norm, scale=model.logit_scale)
        self._blocks = [
            _Block(scope.at(f"layers.{index}"), layer, index)
            for index, layer in enumerate(model.layers)
        ]
        weights.ignore(*model.unused_prefixes)
        weights.check_all_used()
        widths = (model.latent.plain_dim, model.latent.value_dim) if model.latent else None
        self._heads: dict[tuple[Rope, int | None], Heads] = {}
        for rope, window in dict.fromkeys((layer.rope, layer.window) for layer in model.layers):
            table = rotary_table(rope, model.head_dim, context_len, self.device)
            count = len(share.of(model.heads))
            self._heads[rope, window] = Heads(count, model.attention_scale, table, window, widths)

    def empty_block(self, block_size: int, dtype: torch.dtype) -> Tensor:
        """A cache of one block for this rank: [1, kv_head, layer, K|V, token, dim]."""
        model = self.architecture
        planes, width = 2, model.head_dim
        if model.latent:
            planes, width = 1, model.latent.kv_rank + model.head_dim
        pages = len(self.share.of(model.kv_heads)), len(model.layers), planes
        shape = 1, *pages, block_size, stored_width(width, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def forward(
        self, batch: Batch, cache: Tensor, block_table: Tensor, x: Tensor, *, brief: bool = False
    ) -> None:
        """Write the batch's KV, and its hidden states to `x` [tokens, hidden].

        A `brief` pass runs one layer of each kind, which is enough to meet every kernel.
        """
        self._embed(batch.token_ids, x)
        attend = {
            kind: plan_attention(batch, cache, block_table, heads, self.dtype)
            for kind, heads in self._heads.items()
        }
        layers = self.architecture.layers
        for index in map(layers.index, dict.fromkeys(layers)) if brief else range(len(layers)):
            self._blocks[index](x, attend[layers[index].rope, layers[index].window], batch.owners)

    def logits(self, hidden: Tensor) -> Tensor:
        return joined(linear(hidden, self._head), self.share)[:, : self.vocab_size]

    def _embed(self, ids: Tensor, x: Tensor) -> None:
        if self.share.ranks == 1:
            torch.index_select(self._embedding, 0, ids, out=x)
        else:
            own = ids.clamp(self._own_ids[0], self._own_ids[-1])
            torch.mul(self._embedding[own - self._own_ids[0]], (own == ids)[:, None], out=x)
            summed(x, self.share)
        if self.architecture.embedding_scale != 1:
            x *= self.architecture.embedding_scale

    def _vocabulary(self, weights: Weights, name: str) -> Tensor:
        """A row for each of this rank's token ids: zeros for those that the checkpoint lacks."""
        model = self.architecture
        stored = range(model.vocab_size)[self._own_ids.start : self._own_ids.stop]
        matrix = weights.take(name, Span(model.vocab_size, stored), Span.whole(model.hidden))
        lacking = len(self._own_ids) - len(stored)
        return F.pad(matrix, (0, 0, 0, lacking)) if lacking else matrix
