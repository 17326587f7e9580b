"""Work that depends only on a size, padded to one of a few sizes and replayed as a CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable

import torch

# Past this many tokens the GPU takes longer over a step than Python takes to launch it.
GRAPH_TOKENS = 2048


def token_sizes(most: int) -> list[int]:
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 192, 32), *range(192, 1152, 64)]
    sizes += [*range(1152, GRAPH_TOKENS, 128), *range(GRAPH_TOKENS, most + 64, 64)]
    return sizes[: bisect_left(sizes, most) + 1]


def draw_sizes(most: int) -> list[int]:
    sizes = [1, 4, 16, 32, *range(64, 512, 64), *range(512, most, 256)]
    return [*sizes[: bisect_left(sizes, most)], most]


class Pass:
    def __init__(self, work: Callable[[int], None], sizes: list[int], padded: bool) -> None:
        self.sizes, self.padded = sizes, padded
        self._work = work
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def __call__(self, size: int) -> None:
        if size > self.sizes[-1]:
            raise ValueError(f"a step of {size} is past the runner's capacity of {self.sizes[-1]}")
        if self.padded:
            size = self.sizes[bisect_left(self.sizes, size)]
        if size in self._graphs:
            self._graphs[size].replay()
        else:
            self._work(size)

    def distinct_sizes(self) -> list[int]:
        """Sizes that between them meet every kernel. Kernels change at powers of two."""
        last = self.sizes[-1]
        return [s for s in self.sizes if s <= GRAPH_TOKENS or s.bit_count() == 1 or s == last]

    def capture(self, pool: "torch.cuda._POOL_HANDLE", up_to: int) -> None:
        """Call on a side stream. Graphs may share a pool because none leaves a result in it."""
        for size in reversed(self.sizes):  # the smaller ones then reuse the first one's memory
            if size <= up_to:
                graph = self._graphs[size] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._work(size)
                graph.capture_end()
