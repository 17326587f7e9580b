"""Readies runners on a GPU, so that nothing compiles or is captured once they serve."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar
from unittest.mock import patch

import torch
import triton
from torch.overrides import TorchFunctionMode

from baton.engine.compute.passes import GRAPH_TOKENS
from baton.engine.compute.runner import ModelRunner


def compile_kernels(runners: Sequence[ModelRunner]) -> None:
    """Triton compiles a kernel at its first launch, one at a time. Do them all at once instead."""
    launch, kernels = triton.JITFunction.run, []

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernels.append(launch(function, *args, **options | {"warmup": True}))

    threads = min(16, len(os.sched_getaffinity(0)))
    device = (torch.cuda.current_device(),)
    with ThreadPoolExecutor(threads, initializer=torch.cuda.set_device, initargs=device) as pool:
        with (
            triton.AsyncCompileMode(pool),
            patch.object(triton.JITFunction, "run", compile_only),
            _EmptyIsZero(),
        ):
            for runner in runners:
                runner.rehearse()
        compiled = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels}
        list(pool.map(lambda kernel: kernel.run, compiled))  # builds and loads each one's launcher


def capture_graphs(runners: Sequence[ModelRunner]) -> None:
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for runner in runners:
            # cuBLAS sets up a workspace for each stream, which it must not do during a capture.
            model = runner.model
            model.logits(torch.zeros(16, model.architecture.hidden).to(model.device, model.dtype))
            runner.layers.capture(pool, GRAPH_TOKENS)
            runner.streams.capture(pool, GRAPH_TOKENS)
            runner.head.capture(pool, runner.head.sizes[-1])
    torch.cuda.synchronize()


class _EmptyIsZero(TorchFunctionMode):
    """While kernels are not launched, torch must not take their unwritten outputs for indices."""

    _ZEROED: ClassVar[dict[object, Callable[..., Any]]] = {
        torch.empty: torch.zeros,
        torch.empty_like: torch.zeros_like,
        torch.Tensor.new_empty: torch.Tensor.new_zeros,
    }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._ZEROED.get(func, func)(*args, **kwargs or {})
