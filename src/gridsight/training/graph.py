"""Replaying a function from CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., None]
Key = tuple[Function, tuple[torch.Size, ...]]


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
    Every call runs it exactly once. The first with new shapes is eager, so that kernels get compiled and
    constants uploaded; the later ones are replayed.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._seen: set[Key] = set()
        self._captured: dict[Key, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._places: dict[tuple[Function, int], Tensor] = {}  # of the inputs, whatever their shapes
        self._pool = torch.cuda.MemPool()  # last, so that it is freed after the graphs that use it

    def wrap(self, function: Function) -> Function:
        return partial(self._call, function)

    @contextmanager
    def lending_memory(self) -> Iterator[None]:
        """Eager work within this uses the graphs' idle memory, so no tensor that it makes may outlive it."""
        with _no_collection(), self._aside(), torch.cuda.use_mem_pool(self._pool):
            yield

    def _call(self, function: Function, *inputs: Tensor) -> None:
        key = function, tuple(tensor.shape for tensor in inputs)
        if key not in self._seen:
            self._seen.add(key)
            self._release()  # an eager call beside the graphs would need their memory a second time
            with self._aside():
                function(*inputs)
            return
        if key not in self._captured:
            self._capture(key, inputs)
        graph, fixed = self._captured[key]
        for place, tensor in zip(fixed, inputs, strict=True):
            place.copy_(tensor)
        graph.replay()

    def _release(self) -> None:
        if self._captured:
            torch.cuda.synchronize()
            self._captured, self._places = {}, {}
            self._pool = torch.cuda.MemPool()
            torch.cuda.empty_cache()

    def _capture(self, key: Key, inputs: tuple[Tensor, ...]) -> None:
        function, graph = key[0], torch.cuda.CUDAGraph()
        fixed = [self._place(function, position, tensor) for position, tensor in enumerate(inputs)]
        pool: Any = self._pool.id
        # "thread_local": the image store's threads go on pinning memory meanwhile.
        with _no_collection(), torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            function(*fixed)
        self._captured[key] = graph, fixed

    def _place(self, function: Function, position: int, like: Tensor) -> Tensor:
        """Where a graph reads an input. An epoch's short last batch uses the start of a whole one's place."""
        place = self._places.get((function, position))
        if place is None or place.shape[1:] != like.shape[1:] or len(place) < len(like):
            place = self._places[function, position] = torch.empty_like(like)
        return place[: len(like)]

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """On the stream that is captured, since memory and libraries' workspaces belong to one stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)
