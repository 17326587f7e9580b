"""The parts of a layer. Each adds this rank's part of its output for `x` to `out`."""

from torch import Tensor

from baton.engine.models.architecture import Mixture
from baton.engine.models.scope import Projection, Scope
from baton.engine.models.weights import Span
from baton.kernels.attention import Attend
from baton.kernels.linear import linear
from baton.kernels.moe import mixture
from baton.kernels.weights import Experts, Norm, pack, pack_each


class Attention:
    def __init__(self, scope: Scope, norm: Norm, index: int) -> None:
        model, self._index = scope.model, index
        hidden = Span.whole(model.hidden)
        q, kv = (scope.divided(heads, model.head_dim) for heads in (model.heads, model.kv_heads))
        qkv = [Projection("q_proj", q), Projection("k_proj", kv), Projection("v_proj", kv)]
        self._qkv = scope.linear(qkv, hidden, model.qkv_bias, norm=norm)
        self._norms = [scope.norm(f"{of}_norm", model.head_dim) for of in "qk" if model.qk_norm]
        self._output = scope.linear(
            [Projection("o_proj", hidden)], q, model.output_bias, scale=model.residual_scale
        )

    def __call__(self, x: Tensor, attend: Attend, out: Tensor) -> None:
        linear(attend(linear(x, self._qkv), self._index, *self._norms), self._output, out)


class Mlp:
    def __init__(self, scope: Scope, norm: Norm, width: int) -> None:
        model = scope.model
        hidden, units = Span.whole(model.hidden), scope.divided(width)
        gate_up = [Projection("gate_proj", units), Projection("up_proj", units)]
        self._gate_up = scope.linear(
            gate_up, hidden, model.mlp_bias, norm=norm, activation=model.activation
        )
        self._down = scope.linear(
            [Projection("down_proj", hidden)], units, model.mlp_bias, scale=model.residual_scale
        )

    def __call__(self, x: Tensor, owners: Tensor, out: Tensor) -> None:
        linear(linear(x, self._gate_up), self._down, out)


class SparseMlp:
    def __init__(self, scope: Scope, norm: Norm, shape: Mixture) -> None:
        hidden, count = Span.whole(scope.model.hidden), Span.whole(shape.count)
        gate_up, down = _expert_weights(scope.at("experts"), shape)
        self._experts = Experts(
            norm,
            pack(scope.stack([Projection("gate", count)], "weight", hidden)),
            pack_each(gate_up),
            pack_each(down),
            shape.per_token,
            shape.normalize,
            scale=scope.model.residual_scale,
        )

    def __call__(self, x: Tensor, owners: Tensor, out: Tensor) -> None:
        mixture(x, self._experts, owners, out)


def _expert_weights(scope: Scope, shape: Mixture) -> tuple[Tensor, Tensor]:
    """Checkpoints hold either three matrices for each expert, or two stacks for all of them."""
    weights, prefix, hidden = scope.weights, scope.prefix, Span.whole(scope.model.hidden)
    if scope.share.whole_experts:
        experts, units = scope.divided(shape.count), Span.whole(shape.width)
    else:
        experts, units = Span.whole(shape.count), scope.divided(shape.width)
    gate_up = weights.empty(len(experts.part), 2 * len(units.part), hidden.size)
    down = weights.empty(len(experts.part), hidden.size, len(units.part))
    gate, up = gate_up.chunk(2, 1)
    if weights.stored(f"{prefix}0.down_proj.weight"):
        for place, expert in enumerate(experts.part):
            weights.fill(f"{prefix}{expert}.gate_proj.weight", gate[place], units, hidden)
            weights.fill(f"{prefix}{expert}.up_proj.weight", up[place], units, hidden)
            weights.fill(f"{prefix}{expert}.down_proj.weight", down[place], hidden, units)
        weights.ignore(*(f"{prefix}{i}." for i in range(shape.count) if i not in experts.part))
    else:
        for half, first in ((gate, 0), (up, shape.width)):
            rows = Span(2 * shape.width, range(first + units.part.start, first + units.part.stop))
            weights.fill(f"{prefix}gate_up_proj", half, experts, rows, hidden)
        weights.fill(f"{prefix}down_proj", down, experts, hidden, units)
    return gate_up, down
