"""Replaying a function from CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

EAGER_CALLS = 2  # cuDNN picks its algorithms and constants get uploaded in these


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier run's graphs, as Python's collector may at any moment, would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Graphs:
    """Captures functions of tensors, once for each set of shapes, into graphs that share their memory.

    A function must not make the host wait, and must leave its results in tensors that existed before.
    Every call runs it exactly once: the first calls eagerly, the later ones by replay.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def wrap(self, function: Callable[..., None]) -> Callable[..., None]:
        calls: dict[tuple[torch.Size, ...], int] = {}
        captured: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        # By position and shape, so that graphs for more label slots share the images' place.
        places: dict[tuple[int, torch.Size], Tensor] = {}

        def call(*inputs: Tensor) -> None:
            shapes = tuple(tensor.shape for tensor in inputs)
            calls[shapes] = calls.get(shapes, 0) + 1
            if calls[shapes] <= EAGER_CALLS:
                self._run_aside(function, inputs)
                return
            if shapes not in captured:
                graph = torch.cuda.CUDAGraph()
                fixed = [places.setdefault((at, x.shape), torch.empty_like(x)) for at, x in enumerate(inputs)]
                # "thread_local": the image store's threads go on pinning memory meanwhile.
                capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
                with _no_collection(), capture:
                    function(*fixed)
                captured[shapes] = graph, fixed
            graph, fixed = captured[shapes]
            for place, tensor in zip(fixed, inputs, strict=True):
                place.copy_(tensor)
            graph.replay()

        return call

    def _run_aside(self, function: Callable[..., None], inputs: tuple[Tensor, ...]) -> None:
        # On the stream that will be captured, since libraries set up their workspaces stream by stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
