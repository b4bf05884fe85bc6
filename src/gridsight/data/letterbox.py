"""Fitting an image into a network's input: scaled without distortion, and padded evenly with grey."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from gridsight.data.images import GREY, scaled_size
from gridsight.padding import Padding, split_evenly

Shape = tuple[int, int]  # height and width in pixels


@dataclass(frozen=True)
class Letterbox:
    """Where an image lies in the network's input."""

    original: Shape
    scaled: Shape
    padded: Shape
    shrinking: int = cv2.INTER_LINEAR  # the interpolation for an image that gets smaller

    @classmethod
    def for_prediction(cls, original: Shape, size: Shape, multiple: int | None) -> "Letterbox":
        """Fit within `size`; then pad to a `multiple` or, for None, to all of `size`."""
        gain = min(size[0] / original[0], size[1] / original[1])
        height, width = (max(round(side * gain), 1) for side in original)
        padded = size if multiple is None else (round_up(height, multiple), round_up(width, multiple))
        return cls(original, (height, width), padded)

    @classmethod
    def for_validation(
        cls, original: Shape, size: int, multiple: int, fixed: Shape | None = None
    ) -> "Letterbox":
        """As YOLOv5 validates: the long side is `size`, and there is a border of at least half a stride.

        A network with a `fixed` input shape has no room for the border.
        """
        if fixed:
            return replace(cls.for_prediction(original, fixed, None), shrinking=cv2.INTER_AREA)
        width, height = scaled_size(original[1], original[0], size)
        padded = round_up(height + multiple // 2, multiple), round_up(width + multiple // 2, multiple)
        return cls(original, (height, width), padded, cv2.INTER_AREA)

    @property
    def padding(self) -> Padding:
        return Padding(
            tuple(split_evenly(outer - inner) for outer, inner in zip(self.padded, self.scaled, strict=True))
        )

    def apply(self, image: np.ndarray) -> np.ndarray:
        """uint8 `[*original, 3]` as `[*padded, 3]`."""
        if image.shape[:2] != self.scaled:
            interpolation = self.shrinking if max(self.scaled) < max(self.original) else cv2.INTER_LINEAR
            image = cv2.resize(image, self.scaled[::-1], interpolation=interpolation)
        (top, bottom), (left, right) = self.padding.pads
        return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(GREY,) * 3)

    def restore(self, detections: np.ndarray) -> np.ndarray:
        """Rows that start with corners in the input's pixels, moved and clipped into the original image.

        A box that lay wholly in the padding is dropped.
        """
        origin, scaled, original = (
            np.array(shape[::-1] * 2, np.float32)
            for shape in (self.padding.before, self.scaled, self.original)
        )
        restored = detections.copy()
        restored[:, :4] = np.nan_to_num((detections[:, :4] - origin) * (original / scaled)).clip(0, original)
        return restored[(restored[:, 2:4] > restored[:, :2]).all(1)]


def round_up(side: int, multiple: int) -> int:
    return -(-side // multiple) * multiple
