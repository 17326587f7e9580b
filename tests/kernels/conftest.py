"""Kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tests.kernels.twins import DTYPES, Twins


@pytest.fixture(params=DTYPES, ids=str)
def twins(request):
    torch.manual_seed(0)
    return Twins(request.param)
