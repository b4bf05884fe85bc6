"""Decoding any ordinary image into upright 8-bit RGB."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from gridsight.data.headers import IMAGE_SUFFIXES, opened, pending_orientation, read_whole
from gridsight.documents import FileError

__all__ = ["GREY", "IMAGE_SUFFIXES", "MAX_IMAGE_SIZE", "read_image", "scaled_size", "upright_rgb"]

GREY = 114  # what a network sees around an image
MAX_IMAGE_SIZE = 16_384  # for --img, in pixels


def scaled_size(width: int, height: int, long_side: int) -> tuple[int, int]:
    """Width and height with the longer one at `long_side`. The other is rounded up, as in YOLOv5."""
    longest = max(width, height)
    return -(-width * long_side // longest), -(-height * long_side // longest)


def read_image(
    path: str | Path, long_side: int | None = None, interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """uint8 [H, W, 3], RGB and upright; at `scaled_size` if `long_side` is given. Safe in threads."""
    data, jpeg = read_whole(path)
    if jpeg:
        stored = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        if stored is None:
            raise FileError(path, "is damaged. Replace it with a sound JPEG or PNG.")
        pixels = _turned(cv2.cvtColor(stored, cv2.COLOR_BGR2RGB, dst=stored), jpeg.orientation)
    else:
        with opened(data, path) as image:
            pixels = upright_rgb(image)
    height, width = pixels.shape[:2]
    if long_side is None or long_side == max(width, height):
        return pixels
    size = scaled_size(width, height, long_side)
    return cv2.resize(pixels, size, interpolation=interpolation)


def upright_rgb(image: Image.Image) -> np.ndarray:
    """uint8 [H, W, 3] from a Pillow image of any mode. As in OpenCV, alpha is dropped."""
    orientation = pending_orientation(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        values = np.nan_to_num(np.asarray(image))
        grey = values.clip(0, 1) * 255 if image.mode == "F" and values.max() <= 1 else values
        grey = grey if image.mode == "F" else grey >> 8
        pixels = cv2.cvtColor(grey.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)
    else:
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # Pillow warns about the direct way
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    return _turned(pixels, orientation)


def _turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip = {2: 1, 3: -1, 4: 0}.get((orientation - 1) % 4 + 1)  # OpenCV's codes: across, both ways, down
    return pixels if flip is None else cv2.flip(pixels, flip)
