"""Compiles kernels for a GPU that is not there, as the ops launch them, and runs nothing."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from baton.kernels.device import Gpu
from tests.kernels.twins import pretend_gpu

GPUS = {90: Gpu(132, 232448, 90), 89: Gpu(58, 101376, 89)}


@contextmanager
def compile_only(capability=90):
    """Yields a list that gains the compiled kernel of each launch."""
    launched, run = [], JITFunction.run

    def record(self, *args, warmup, **kwargs):
        launched.append(run(self, *args, warmup=True, **kwargs))

    absent = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(driver, "_active", absent),
        patch.object(JITFunction, "run", record),
        pretend_gpu(GPUS[capability]),
    ):
        yield launched
