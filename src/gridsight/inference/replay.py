"""Replaying a network's kernels from a CUDA graph. For one image, launching them is most of the time."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

MAX_GRAPHS = 16
EAGER_CALLS = 2  # a shape that comes more often is worth capturing; these calls also warm cuDNN up


class Replayed:
    """`function` of one CUDA tensor, captured for shapes that recur. A result lasts until the next call."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._stream: torch.cuda.Stream | None = None
        self._calls: Counter[torch.Size] = Counter()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape not in self._graphs:
            self._calls[x.shape] += 1
            if self._calls[x.shape] <= EAGER_CALLS or len(self._graphs) == MAX_GRAPHS:
                return self._function(x)
            self._capture(x.clone())
        graph, source, result = self._graphs[x.shape]
        source.copy_(x)
        graph.replay()
        return result

    def _capture(self, source: Tensor) -> None:
        # One memory pool serves all graphs: they never run together, and no result outlives the next call.
        pool = next((graph.pool() for graph, _, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(source.device):
            stream = self._stream = self._stream or torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._function(source)  # libraries allocate their workspaces on a stream's first use
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = self._function(source)
        self._graphs[source.shape] = graph, source, result
