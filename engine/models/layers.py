"""The parts of a layer. Each returns this rank's part of its output for `x`, added to any `out`."""

import torch
from torch import Tensor

from baton.engine.models.architecture import LatentHeads, Mixture
from baton.engine.models.scope import Scope
from baton.engine.models.weights import Span, mapped
from baton.kernels.attention import Attend, attend_latent
from baton.kernels.linear import linear, mlp
from baton.kernels.moe import mixture
from baton.kernels.weights import Experts, Groups, Latent, Linear, Matrix, Norm, pack, pack_each


class Attention:
    def __init__(self, scope: Scope, norm: Norm, index: int) -> None:
        model, self._index = scope.model, index
        hidden = Span.whole(model.hidden)
        q, kv = (scope.divided(heads, model.head_dim) for heads in (model.heads, model.kv_heads))
        qkv = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self._qkv = scope.linear(qkv, hidden, model.qkv_bias, norm=norm)
        self._norms = [scope.norm(f"{of}_norm", model.head_dim) for of in "qk" if model.qk_norm]
        self._output = scope.linear(
            {"o_proj": hidden}, q, model.output_bias, scale=model.residual_scale
        )

    def __call__(self, x: Tensor, attend: Attend, out: Tensor | None) -> Tensor:
        return linear(attend(linear(x, self._qkv), self._index, *self._norms), self._output, out)


class LatentAttention:
    def __init__(self, scope: Scope, norm: Norm, index: int, shape: LatentHeads) -> None:
        model, self._index = scope.model, index
        hidden, rotated = Span.whole(model.hidden), model.head_dim
        self._kv_width = shape.kv_rank + rotated

        def rotating(name: str, heads: int, plain: int, inputs: Span) -> Matrix:
            """A projection whose heads end in rotated rows, with those pairs split into halves."""
            rows = scope.divided(heads, plain + rotated)
            order = torch.arange(len(rows.part)).view(-1, plain + rotated)
            if shape.interleaved:
                order[:, plain:] = torch.cat([order[:, plain::2], order[:, plain + 1 :: 2]], 1)
            return mapped(scope.matrix(name, rows, inputs), lambda each: each[order.flatten()])

        self._queries = None
        if shape.q_rank is None:
            q = rotating("q_proj.weight", model.heads, shape.plain_dim, hidden)
        else:
            narrow = Span.whole(shape.q_rank)
            q = scope.matrix("q_a_proj.weight", narrow, hidden)
            widen = scope.packed(rotating("q_b_proj.weight", model.heads, shape.plain_dim, narrow))
            self._queries = Linear(widen, norm=scope.norm("q_a_layernorm", shape.q_rank))
        kv = rotating("kv_a_proj_with_mqa.weight", 1, shape.kv_rank, hidden)
        self._input = Linear(scope.packed(q, kv), norm=norm)

        sizes = [shape.plain_dim, shape.value_dim]
        rows = scope.divided(model.heads, sum(sizes))
        up = scope.take("kv_b_proj.weight", rows, Span.whole(shape.kv_rank))
        keys, values = (
            part.contiguous() for part in up.unflatten(0, (-1, sum(sizes))).split(sizes, 1)
        )
        self._latent = Latent(scope.norm("kv_a_layernorm", shape.kv_rank), keys, values)
        self._output = scope.linear({"o_proj": hidden}, scope.divided(model.heads, shape.value_dim))

    def __call__(self, x: Tensor, attend: Attend, out: Tensor | None) -> Tensor:
        q, kv = linear(x, self._input).tensor_split([-self._kv_width], 1)
        q = linear(q, self._queries) if self._queries else q
        return linear(attend_latent(attend, q, kv, self._index, self._latent), self._output, out)


class Mlp:
    def __init__(self, scope: Scope, norm: Norm, width: int) -> None:
        model = scope.model
        hidden, units = Span.whole(model.hidden), scope.divided(width)
        gate_up = {"gate_proj": units, "up_proj": units}
        self.gate_up = scope.linear(
            gate_up, hidden, model.mlp_bias, norm=norm, activation=model.activation
        )
        self.down = scope.linear(
            {"down_proj": hidden}, units, model.mlp_bias, scale=model.residual_scale
        )

    def __call__(self, x: Tensor, owners: Tensor, out: Tensor | None) -> Tensor:
        return mlp(x, self.gate_up, self.down, out)


class SparseMlp:
    def __init__(self, scope: Scope, norm: Norm, shape: Mixture) -> None:
        hidden, count = Span.whole(scope.model.hidden), Span.whole(shape.count)
        held, units = count, scope.divided(shape.width)
        if scope.share.whole_experts:
            held, units = scope.divided(shape.count), Span.whole(shape.width)
        gate_up, down = _expert_weights(scope.at("experts"), held, units)
        router_type = torch.float32 if shape.float32_router else None
        bias = None
        if shape.sigmoid:
            bias = scope.take("gate.e_score_correction_bias", count, dtype=torch.float32)
        groups = Groups(shape.groups, shape.groups_per_token, 2 if shape.sigmoid else 1)
        self._experts = Experts(
            norm,
            pack(scope.take("gate.weight", count, hidden, dtype=router_type)),
            pack_each(gate_up, scope.weights.dtype),
            pack_each(down, scope.weights.dtype),
            shape.per_token,
            shape.normalize,
            scale=scope.model.residual_scale * shape.scale,
            scoring="sigmoid" if shape.sigmoid else "softmax",
            bias=bias,
            groups=groups if groups.kept < groups.count else None,
            first=held.part.start,
        )
        width = shape.shared_width
        self._shared = Mlp(scope.at("shared_experts"), norm, width) if width else None

    def __call__(self, x: Tensor, owners: Tensor, out: Tensor | None) -> Tensor:
        out = torch.zeros_like(x) if out is None else out
        if self._shared is None:
            return mixture(x, self._experts, owners, out)
        gated = linear(x, self._shared.gate_up)  # first, since `out` may be `x`
        return linear(gated, self._shared.down, mixture(x, self._experts, owners, out))


def _expert_weights(scope: Scope, held: Span, units: Span) -> tuple[Matrix, Matrix]:
    """Checkpoints hold either three matrices for each expert, or two stacks for all of them."""
    weights, hidden = scope.weights, Span.whole(scope.model.hidden)
    if not weights.stored(f"{scope.prefix}0.down_proj.weight"):
        both = scope.matrix("gate_up_proj", held, Span.whole(2 * units.size), hidden)
        own = slice(units.part.start, units.part.stop)
        gate = mapped(both, lambda stack: stack[:, own])
        up = mapped(both, lambda stack: stack[:, units.size :][:, own])
        down = scope.matrix("down_proj", held, hidden, units)
        return weights.join([gate, up]), weights.join([down])

    def stacked(names: list[str], *spans: Span) -> Matrix:
        parts = [scope.matrix(f"{i}.{name}.weight", *spans) for i in held.part for name in names]
        return mapped(weights.join(parts), lambda rows: rows.unflatten(0, (len(held.part), -1)))

    weights.ignore(*(f"{scope.prefix}{i}." for i in range(held.size) if i not in held.part))
    return stacked(["gate_proj", "up_proj"], units, hidden), stacked(["down_proj"], hidden, units)
