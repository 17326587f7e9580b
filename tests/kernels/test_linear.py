import pytest
import torch
import torch.nn.functional as F

from baton.kernels.fp8 import Fp8, quantize
from baton.kernels.linear import linear, mlp, rms_norm
from baton.kernels.weights import Linear, Norm, pack
from tests.kernels.twins import CUDA, uneven


def test_the_torch_version_is_norm_product_gate_and_scaled_add():
    x, weight, bias, gain = (
        torch.randn(3, 20),
        torch.randn(14, 20),
        torch.randn(14),
        torch.randn(20),
    )
    before = torch.randn(3, 7)
    gate, up = F.linear(F.rms_norm(x, [20], gain, 0.1), weight, bias).chunk(2, -1)
    layer = Linear(pack(weight), bias, Norm(gain, 0.1), "silu", 0.5)
    torch.testing.assert_close(linear(x, layer, before.clone()), before + 0.5 * F.silu(gate) * up)


@pytest.mark.parametrize("add", [False, True])
def test_rms_norm_matches_on_a_slice_of_columns(twins, add):
    x, gain, before = twins.randn(3, 90), twins.randn(75), twins.randn(3, 75)
    twins.check(
        lambda put: rms_norm(put(x)[:, 5:80], Norm(put(gain), 0.1), put(before) if add else None)
    )


@pytest.mark.parametrize("tokens", [1, 3, 130])
@pytest.mark.parametrize(
    ("outputs", "inputs", "bias", "norm", "activation", "add"),
    [
        (37, 75, True, True, None, False),
        (261, 64, False, False, None, True),
        (37, 48, True, True, "silu", True),
        (16, 1100, False, False, "gelu_tanh", False),
    ],
)
def test_linear_matches(twins, tokens, outputs, inputs, bias, norm, activation, add):
    rows = outputs * (2 if activation else 1)
    x, before = twins.randn(tokens, inputs), twins.randn(tokens, outputs)
    weight, offsets = twins.randn(rows, inputs, std=inputs**-0.5), twins.randn(rows)
    gain = twins.randn(inputs)

    def compute(put):
        layer = Linear(
            pack(put(weight)),
            put(offsets) if bias else None,
            Norm(put(gain), 0.1) if norm else None,
            activation,
            scale=0.7,
        )
        return linear(put(x), layer, put(before) if add else None)

    twins.check(compute)


@pytest.mark.parametrize("tokens", [20, 100])
def test_a_tall_layer_matches_for_more_tokens(twins, tokens):
    rows = 8200 if CUDA else 280
    x, weight = twins.randn(tokens, 200), twins.randn(rows, 200, std=0.07)
    twins.check(lambda put: linear(put(x), Linear(pack(put(weight)), activation="silu")))


def uneven_matrix(rows, columns):
    return torch.randn(rows, columns) * uneven(rows, columns) / 50


def test_quantizing_keeps_each_block_within_rounding_and_rows_regroup():
    weight = uneven_matrix(300, 200)
    small = quantize(weight)
    assert small.scales.shape == (3, 2)
    torch.testing.assert_close(small.widen(torch.float32), weight, rtol=1 / 16, atol=1e-5)
    rows = small.by_row()
    assert torch.equal(rows.compact().scales, small.scales)
    shifted = Fp8(rows.values[5:], rows.scales[5:]).compact()
    assert torch.equal(shifted.widen(torch.float32), small.widen(torch.float32)[5:])


@pytest.mark.parametrize("tokens", [1, 6, pytest.param(333, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("rows", "inputs", "skipped", "activation"),
    [(256, 512, 0, None), (384, 384, 0, None), (150, 300, 0, "silu"), (150, 144, 10, None)],
)
def test_an_fp8_layer_matches_its_widened_weight(twins, tokens, rows, inputs, skipped, activation):
    weight = quantize(uneven_matrix(rows, inputs)).by_row()
    x, gain, bias = twins.randn(tokens, inputs), twins.randn(inputs), twins.randn(rows - skipped)

    def compute(put):
        values = put(weight.values[skipped:])
        packed = pack(Fp8(values, weight.scales[skipped:].to(values.device)))
        return linear(put(x), Linear(packed, put(bias), Norm(put(gain), 0.1), activation))

    twins.check(compute, rounding=0.08 if tokens > 1 else 0)


@pytest.mark.parametrize(
    ("tokens", "width"), [(6, 128), pytest.param(4301, 2048, marks=pytest.mark.gpu)]
)
def test_an_fp8_mlp_matches_its_widened_weights(twins, tokens, width):
    weights = [quantize(uneven_matrix(*shape)) for shape in ((2 * width, 256), (256, width))]
    x, gain, bias = twins.randn(tokens, 256), twins.randn(256), twins.randn(256, std=0.01)

    def compute(put):
        total = put(torch.zeros_like(x))
        gate_up, down = (pack(Fp8(put(w.values), w.scales.to(total.device))) for w in weights)
        first = Linear(gate_up, norm=Norm(put(gain), 0.1), activation="silu")
        return mlp(put(x), first, Linear(down, put(bias), scale=0.5), total)

    twins.check(compute, rounding=0.12)
