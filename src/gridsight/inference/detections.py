"""One image's detections."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from gridsight.data.images import read_image
from gridsight.inference.class_names import printable
from gridsight.inference.drawing import captions_for, draw_boxes

PRINTED_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The objects in one image, best first. Indexing with a mask, a slice or a number selects some."""

    boxes: np.ndarray  # float32 [D, 4]: x1, y1, x2, y2 in the original image's pixels
    scores: np.ndarray  # float32 [D]
    classes: np.ndarray  # int64 [D]
    class_names: Sequence[str]  # all of the model's
    size: tuple[int, int]  # the image's width and height
    image: str | None = None  # its file, if it came from one
    frame: int | None = None  # in a video: counts the frames that were looked at, from 1
    pixels: np.ndarray | None = None  # uint8 RGB [H, W, 3]; None where the file is read again to draw

    @property
    def names(self) -> list[str]:
        """Each detection's class name."""
        return [self.class_names[number] for number in self.classes]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Any) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[chosen])
        return replace(self, boxes=self.boxes[rows], scores=self.scores[rows], classes=self.classes[rows])

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON: a line of `gridsight predict --json`."""
        return {
            "image": self.image,
            **({} if self.frame is None else {"frame": self.frame}),
            "width": self.size[0],
            "height": self.size[1],
            "boxes": self.boxes.astype(float).round(3).tolist(),
            "scores": self.scores.astype(float).round(5).tolist(),
            "classes": self.classes.tolist(),
            "names": self.names,
        }

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each detection, as `pandas.DataFrame` takes them."""
        plain = self.to_dict()
        rows = zip(plain["boxes"], plain["scores"], plain["classes"], plain["names"], strict=True)
        keys = ("x1", "y1", "x2", "y2", "score", "class", "name")
        return [dict(zip(keys, (*box, *rest), strict=True)) for box, *rest in rows]

    def draw(
        self, line_thickness: int | None = None, hide_labels: bool = False, hide_conf: bool = False
    ) -> Image.Image:
        """A new picture with the boxes on it."""
        picture = read_image(str(self.image)) if self.pixels is None else self.pixels.copy()
        self.draw_into(picture, line_thickness, hide_labels, hide_conf)
        return Image.fromarray(picture)

    def draw_into(
        self,
        picture: np.ndarray,
        line_thickness: int | None = None,
        hide_labels: bool = False,
        hide_conf: bool = False,
    ) -> None:
        """As `draw`, in place on an RGB array of the image's size."""
        names, scores = (
            None if hide_labels else self.class_names,
            None if hide_labels or hide_conf else self.scores,
        )
        captions, in_video = captions_for(self.classes, names, scores), self.frame is not None
        draw_boxes(picture, self.boxes, self.classes, captions, line_thickness, steady=in_video)

    def summary(self) -> str:
        """One line, such as `street.jpg: 3 person, 1 bus`."""
        place = (self.image or "image") + ("" if self.frame is None else f", frame {self.frame}")
        counts = ", ".join(f"{count} {name}" for name, count in Counter(self.names).most_common())
        return printable(f"{place}: {counts or 'no detections'}")

    def __repr__(self) -> str:
        lines = [self.summary()]
        if len(self):
            lines.append("".join(f"{title:>8}" for title in ("x1", "y1", "x2", "y2", "score")) + "  class")
        for box, score, name in zip(self.boxes[:PRINTED_ROWS], self.scores, self.names, strict=False):
            lines.append("".join(f"{side:8.1f}" for side in box) + f"{score:8.2f}  {printable(name)}")
        if len(self) > PRINTED_ROWS:
            lines.append(f"  and {len(self) - PRINTED_ROWS} more")
        return "\n".join(lines)

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows."""
        return self.draw()._repr_png_()
