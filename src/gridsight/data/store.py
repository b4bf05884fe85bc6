"""Where the training images wait, scaled to the training size: on the device, in host memory, or on disk."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

import torch
from torch import Tensor

from gridsight.console import progress
from gridsight.data.images import read_image
from gridsight.devices import free_memory

Place = Literal["gpu", "ram", "disk"]
PLACES = {"gpu": "kept in GPU memory", "ram": "kept in host memory", "disk": "streamed from disk"}
SHARE_OF_FREE_MEMORY = 0.6


def choose_place(image_bytes: int, step_bytes: int, device: torch.device, processes: int = 1) -> Place:
    """The nearest place with room for the images, beside a training step, in each of a host's `processes`."""
    on_gpu = device.type == "cuda"
    if on_gpu and image_bytes < SHARE_OF_FREE_MEMORY * (free_memory(device) - step_bytes):
        return "gpu"
    spare = free_memory(torch.device("cpu")) / processes - (0 if on_gpu else step_bytes)
    return "ram" if image_bytes < SHARE_OF_FREE_MEMORY * spare else "disk"


def _packed(images: list[Tensor], device: torch.device) -> list[Tensor]:
    """Copies on the device, in one block. One by one, the allocator's rounding would waste up to a third."""
    sizes = [image.numel() for image in images]
    places = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
    return [place.view(image.shape).copy_(image) for place, image in zip(places, images, strict=True)]


class ImageStore:
    """Hands out images on the training device, as uint8 `[H, W, 3]`.

    Those that do not live there pass through a pool, which worker threads fill ahead of need.
    """

    def __init__(
        self,
        paths: Sequence[str],
        long_side: int,
        device: torch.device,
        place: Place,
        workers: int,
        show: bool,
    ) -> None:
        self.device = device
        self.seconds_waited = 0.0
        self._workers = ThreadPoolExecutor(max(workers, 1))
        self._coming: dict[int, Future[Tensor]] = {}
        self._arrived: dict[int, Tensor] = {}
        self._resident = place == "gpu" or (place == "ram" and device.type == "cpu")

        def decode(index: int) -> Tensor:
            return torch.from_numpy(read_image(paths[index], long_side))

        self._source: Callable[[int], Tensor] = decode
        if place != "disk":
            kept: list[Tensor] = []
            with progress("decoding", len(paths), show) as advance:
                # In runs, so that decoded images bound for a GPU do not pile up on the host.
                for start in range(0, len(paths), 1024):
                    for image in self._workers.map(decode, range(start, min(start + 1024, len(paths)))):
                        kept.append(image)
                        advance()
                    if self._resident and device.type != "cpu":
                        kept[start:] = _packed(kept[start:], device)
            self._source = kept.__getitem__

    def fetch(self, needed: Sequence[int], pool: Sequence[int]) -> dict[int, Tensor]:
        """The `needed` images. `pool` lists, in order of need, all that should be kept or made ready."""
        if self._resident:
            return {index: self._source(index) for index in needed}
        wanted = set(pool)
        self._arrived = {index: image for index, image in self._arrived.items() if index in wanted}
        self._coming = {index: image for index, image in self._coming.items() if index in wanted}
        for index in pool:
            if index not in self._arrived and index not in self._coming:
                self._coming[index] = self._workers.submit(self._load, index)
        start = time.perf_counter()
        for index in self._coming.keys() & needed:
            self._arrived[index] = self._coming.pop(index).result().to(self.device, non_blocking=True)
        self.seconds_waited += time.perf_counter() - start
        return self._arrived

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _load(self, index: int) -> Tensor:
        image = self._source(index)
        return image.pin_memory() if self.device.type == "cuda" else image
