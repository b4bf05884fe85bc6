"""Images on their way to the network: from files, videos, a camera or memory."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from gridsight.data.headers import check_pixels
from gridsight.data.images import read_image, upright_rgb
from gridsight.documents import FileError
from gridsight.errors import InputError
from gridsight.inference.sources import Source
from gridsight.padding.amounts import whole_number

DEFAULT_RATE = 30.0  # frames a second, where a video does not say


@dataclass(frozen=True)
class Frame:
    read: Callable[[], np.ndarray]  # gives uint8 RGB [H, W, 3] or raises FileError; runs in any thread
    path: str | None = None
    number: int | None = None  # in a video, from 1
    rate: float = DEFAULT_RATE  # of the frames that are given, a second


def read_frames(sources: Sequence[Source], stride: int = 1) -> Generator[Frame]:
    """Every image, and every `stride`th frame of every video. A video's fault is a frame that fails."""
    whole_number("--vid-stride", stride, least=1)
    for source in sources:
        if source.kind == "image":
            yield Frame(partial(read_image, source.path), source.path)
            continue
        try:
            yield from _video_frames(source, stride)
        except FileError as error:
            yield Frame(partial(_fail, error), source.path)


def promised_frames(source: Source) -> int:
    """How many frames a video says that it has; 0 if it does not say."""
    if source.kind == "video" and os.path.isfile(source.path):
        with suppress(FileError):  # reported when its turn comes
            return max(int(_capture(source).get(cv2.CAP_PROP_FRAME_COUNT)), 0)
    return 0


def _capture(source: Source) -> cv2.VideoCapture:
    if source.kind == "camera":
        return cv2.VideoCapture(min(int(source.path), 99))  # from 100 on, a number selects a driver
    return cv2.VideoCapture(ffmpeg_name(source.path), cv2.CAP_FFMPEG)


def ffmpeg_name(path: str | Path) -> str:
    """An absolute path, which FFmpeg cannot take for a protocol. OpenCV takes Unicode only."""
    name = os.path.abspath(path)
    if name.encode(errors="replace").decode() != name:
        raise FileError(path, "has a name that is not valid Unicode. Rename it.")
    return name


def _fail(error: FileError) -> np.ndarray:
    raise error


def _video_frames(source: Source, stride: int) -> Iterator[Frame]:
    if source.kind == "video" and not os.path.isfile(source.path):
        raise FileError(source.path, "is not a file. Check the path.")
    capture = _capture(source)
    try:
        rate, promised = capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        rate = rate if 0 < rate < 1000 else DEFAULT_RATE
        check_pixels(
            int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)),
            int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)),
            source.path,
        )
        seen, seconds = 0, 0.0
        while capture.grab():
            seen, seconds = seen + 1, max(seconds, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            if seen % stride == 0:
                decoded, pixels = capture.retrieve()
                if not decoded:
                    raise FileError(source.path, f"is damaged at frame {seen:,}. Copy it again.")
                read = partial(cv2.cvtColor, pixels, cv2.COLOR_BGR2RGB)
                yield Frame(read, source.path, seen // stride, rate / stride)
    finally:
        capture.release()
    if not seen and source.kind == "camera":
        raise FileError(
            source.path, "is no camera that can be opened. Check its number, and that it is free."
        )
    if not seen:
        raise FileError(source.path, "is not a readable video. Copy it again, or convert it to MP4.")
    # Some containers only estimate their length, so both the count and the clock have to fall well short.
    if max(seen, seconds * rate) < 0.9 * promised - 2:
        raise FileError(source.path, f"is cut short, after {seen:,} of {promised:,} frames. Copy it again.")


def is_batch(images: Any) -> bool:
    if hasattr(images, "ndim"):
        return bool(images.ndim == 4)
    return isinstance(images, Iterable) and not isinstance(images, bytes)


def frames_in_memory(images: Any) -> Generator[Frame]:
    """One image or several: image files' paths, Pillow images, arrays or tensors."""
    for image in images if is_batch(images) else [images]:
        if isinstance(image, str | os.PathLike):
            path = os.path.expanduser(image)
            yield Frame(partial(read_image, path), path)
        else:
            # Converted now: an iterator may refill its buffer, or close its file, before a thread looks.
            yield Frame(partial(np.asarray, as_pixels(image)))


def as_pixels(image: Any) -> np.ndarray:
    """A uint8 RGB `[H, W, 3]` copy of a Pillow image, an array or a tensor (channels first or last)."""
    if isinstance(image, Image.Image):
        return upright_rgb(image)
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"Cannot predict on a {type(image).__name__}. Give a path, a Pillow image, an array or a tensor."
        )
    values = image[..., None] if image.ndim == 2 else image
    axes = [
        axis
        for axis in ((0, 2) if is_tensor and image.ndim == 3 else (2, 0))
        if values.ndim == 3 and values.shape[axis] in (1, 3, 4)
    ]
    if not axes or not values.size:
        raise InputError(f"The image's shape is {list(image.shape)}. Give [H, W, 3], [3, H, W] or [H, W].")
    values = _as_bytes(np.moveaxis(values, axes[0], 2)[..., :3])
    return np.array(np.broadcast_to(values, (*values.shape[:2], 3)), order="C")


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    low, high = values.min(), values.max()
    # Resampling overshoots a little, so the ranges have some slack.
    full = 1 if values.dtype.kind in "fb" and high < 2 else 255
    if not -0.25 * full <= low <= high <= 1.25 * full:
        raise InputError(
            f"The image's values run from {low:g} to {high:g}. Give 0 to 255, or floats from 0 to 1, without "
            "normalising."
        )
    return np.rint(values * np.float32(255 / full)).clip(0, 255).astype(np.uint8)
