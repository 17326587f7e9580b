"""The interpreter accepts code that the compiler refuses, so compile each kind of kernel."""

import os
import subprocess
import sys

import pytest
import torch

from baton.kernels.attention import attend_latent, plan_attention
from baton.kernels.batch import expand
from baton.kernels.cache import stored_width
from baton.kernels.fp8 import E4M3, Fp8
from baton.kernels.linear import linear
from baton.kernels.moe import mixture
from baton.kernels.weights import Experts, Groups, Heads, Latent, Linear, Norm
from tests.kernels.offline import GPUS, compile_only


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def matrix(fp8, *shape):
    scales = empty(*shape[:-2], shape[-2] // 128, shape[-1] // 128, dtype=torch.float32)
    return Fp8(empty(*shape, dtype=E4M3), scales) if fp8 else empty(*shape)


def attention(tokens, layer=0, rows=4, dim=128, cached=torch.bfloat16, window=None):
    cache = empty(rows, 4, 40, 2, 64, stored_width(dim, cached), dtype=cached)
    heads = Heads(16, 0.1, empty(8, dim, dtype=torch.float32), window)
    batch, norm = expand(ints(rows, 4), ints(rows, rows), tokens), Norm(empty(dim), 1e-6)
    attend = plan_attention(batch, cache, ints(rows, rows), heads, torch.bfloat16)
    attend(empty(tokens, 24 * dim), layer, norm, norm)


def latent_attention(tokens):
    cache, table = empty(4, 1, 40, 1, 64, 576), ints(4, 4)
    heads = Heads(16, 0.1, empty(8, 64, dtype=torch.float32), expanded=(128, 128))
    attend = plan_attention(expand(ints(4, 4), table, tokens), cache, table, heads)
    latent = Latent(Norm(empty(512), 1e-6), *empty(2, 16, 128, 512))
    attend_latent(attend, empty(tokens, 16 * 192), empty(tokens, 576), 0, latent)


def layers(tokens, fp8=False, **routing):
    x, norm = empty(tokens, 256), Norm(empty(256), 1e-6)
    linear(x, Linear(matrix(fp8, 256, 256), norm=norm, activation="silu"))
    weights = matrix(fp8, 16, 512, 256), matrix(fp8, 16, 256, 256)
    mixture(x, Experts(norm, empty(16, 256), *weights, 2, **routing), ints(tokens), x)


def compile_everything(capability):
    with compile_only(capability) as launched:
        for tokens in (1, 2, 2048):
            attention(tokens)
        latent_attention(192)
        for tokens in (1, 8, 256, 2048):
            layers(tokens)
        if capability == 90:
            attention(2, dim=256, cached=E4M3, window=1000)
            attention(2048, dim=256, window=1000)
            for tokens in (1, 2048):
                layers(tokens, fp8=True, scoring="sigmoid", groups=Groups(4, 2, 2))
        for kernel in launched:
            assert kernel.metadata.shared <= GPUS[capability].shared_bytes, kernel.name

        warm = set(launched)
        for size in (1, 3, 16, 17):
            attention(size, layer=size, rows=size)
        attention(2112)
        latent_attention(2112)
        layers(2112)
        assert {kernel.name for kernel in set(launched) - warm} == set()


@pytest.mark.parametrize("capability", GPUS)
def test_kernels_compile_fit_and_need_no_variant_for_a_new_size(capability):
    command = [sys.executable, "-m", "tests.kernels.test_compile", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    compile_everything(int(sys.argv[1]))
