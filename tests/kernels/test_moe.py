from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.fp8 import Fp8, quantize
from baton.kernels.moe import mixture
from baton.kernels.weights import Experts, Groups, Norm, pack, pack_each
from tests.kernels.twins import Twins, uneven

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # padding, in the interpreter


def block(twins, tokens, count, hidden, width):
    """The router reads each logit from one input, so that rounding cannot reorder the experts."""
    x = twins.randn(tokens, hidden)
    x[:, :count] = torch.rand(tokens, count).argsort() / 8
    x[:, 1] = -4  # no token chooses this expert
    gain = twins.randn(hidden).index_fill(0, torch.arange(count), 1)
    gate_up = twins.randn(count, 2 * width, hidden, std=hidden**-0.5)
    down = twins.randn(count, hidden, width, std=4 * width**-0.5)
    gate_up[1] = down[1] = torch.nan
    return x, gain, torch.eye(count, hidden), gate_up, down


def experts(put, gain, router, gate_up, down, **options):
    weights = pack(put(router)), pack_each(put(gate_up)), pack_each(put(down))
    return Experts(Norm(put(gain), 1e-5), *weights, **options)


@pytest.mark.parametrize("normalize", [False, True])
def test_the_torch_version_sums_each_tokens_best_experts(normalize):
    x, *weights = block(Twins(torch.float32), 5, 6, 24, 10)
    gain, router, gate_up, down = weights
    expected = x.clone()
    for token, row in enumerate(F.rms_norm(x, [24], gain, 1e-5)):
        shares, chosen = (router @ row).softmax(0).topk(2)
        for share, expert in zip(
            shares / shares.sum() if normalize else shares, chosen, strict=True
        ):
            gate, up = (gate_up[expert] @ row).chunk(2)
            expected[token] += 0.5 * share * (down[expert] @ (F.silu(gate) * up))
    layer = experts(torch.clone, *weights, top_k=2, normalize=normalize, scale=0.5)
    torch.testing.assert_close(mixture(x, layer, torch.zeros(5), x), expected)


@pytest.mark.parametrize(
    ("tokens", "padding", "count", "top_k", "hidden", "width", "normalize"),
    [
        (1, 0, 6, 3, 21, 11, True),
        (2, 1, 16, 2, 24, 8, False),
        (9, 2, 6, 3, 75, 37, False),
        (4, 4, 4, 2, 16, 16, True),
        (40, 3, 5, 2, 136, 72, True),
        (140, 5, 3, 2, 32, 24, True),
        pytest.param(700, 9, 6, 2, 320, 192, True, marks=pytest.mark.gpu),
        pytest.param(5000, 1, 24, 3, 512, 256, False, marks=pytest.mark.gpu),
        pytest.param(130, 0, 4, 2, 64, 64, True, marks=pytest.mark.gpu),
    ],
)
def test_mixture_matches_with_idle_experts_and_padding(
    twins, tokens, padding, count, top_k, hidden, width, normalize
):
    x, *weights = block(twins, tokens, count, hidden, width)
    owners = torch.zeros(tokens, dtype=torch.int32)
    x[tokens - padding :], owners[tokens - padding :] = torch.nan, -1

    def compute(put):
        layer = experts(put, *weights, top_k=top_k, normalize=normalize, scale=0.5)
        residual = put(x)
        return mixture(residual, layer, put(owners), residual)

    twins.check(compute)


ROUTINGS = {
    "best of groups": {"groups": Groups(3, 2, 1), "normalize": False},
    "biased sigmoid in groups": {"groups": Groups(3, 1, 2), "scoring": "sigmoid", "bias": True},
}


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("name", ROUTINGS)
def test_grouped_routing_matches_with_a_float32_router(twins, name, tokens):
    x, gain, router, gate_up, down = block(twins, tokens, 12, 24, 8)
    gate_up, down, bias = gate_up.nan_to_num(), down.nan_to_num(), torch.randn(12) - 1

    def compute(put):
        residual, options = put(x), dict(ROUTINGS[name])
        if "bias" in options:
            options["bias"] = bias.to(residual.device)
        layer = experts(put, gain, router, gate_up, down, top_k=3, **options)
        layer = replace(layer, router=router.to(residual.device))
        return mixture(residual, layer, put(torch.zeros(tokens, dtype=torch.int32)), residual)

    twins.check(compute)


@pytest.mark.parametrize("tokens", [1, 7])
def test_shares_of_the_experts_add_up_to_the_whole(twins, tokens):
    x, gain, router, gate_up, down = block(twins, tokens, 6, 24, 8)

    def compute(put, shares=((0, 2), (2, 6))):
        total, owners = put(x), put(torch.zeros(tokens, dtype=torch.int32))
        for first, end in shares:
            layer = experts(
                put, gain, router, gate_up[first:end], down[first:end], top_k=2, first=first
            )
            mixture(put(x), layer, owners, total)
        return total

    torch.testing.assert_close(compute(torch.clone), compute(torch.clone, [(0, 6)]))
    twins.check(compute)


@pytest.mark.parametrize(
    ("tokens", "hidden", "width"),
    [
        (1, 144, 128),
        (5, 144, 40),
        (100, 144, 128),
        pytest.param(900, 384, 256, marks=pytest.mark.gpu),
    ],
)
def test_fp8_experts_match_their_widened_weights(twins, tokens, hidden, width):
    x, gain, router, *weights = block(twins, tokens, 3, hidden, width)
    weights = [quantize(w * uneven(*w.shape)) for w in weights]

    def compute(put):
        residual = put(x)
        packed = [pack_each(Fp8(put(w.values), w.scales.to(residual.device))) for w in weights]
        layer = Experts(Norm(put(gain), 1e-5), pack(put(router)), *packed, top_k=2)
        return mixture(residual, layer, put(torch.zeros(tokens, dtype=torch.int32)), residual)

    twins.check(compute, rounding=0.1 if tokens > 1 else 0)
