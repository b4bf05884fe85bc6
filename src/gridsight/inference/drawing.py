"""Drawing boxes on pictures."""

import colorsys
import math
from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from gridsight.inference.lettering import lettering

Colour = tuple[int, int, int]

SHEET_WIDTH = 1920
LARGEST_TILE = 640
MAX_TILES = 16
GAP = 6
SMALLEST_LETTERS = 12
LEGEND_SIZE = 16
MAX_LEGEND = 60


def class_colour(number: int) -> Colour:
    """RGB. Hues step by the golden angle, so neighbouring classes never look alike."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + number * 0.381966) % 1, 0.9, (0.95, 0.8)[number // 8 % 2])
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    picture: np.ndarray,
    boxes: np.ndarray,
    classes: np.ndarray,
    captions: Sequence[Sequence[str]],
    thickness: int | None = None,
    tidy: bool = False,
    steady: bool = False,
) -> None:
    """Draw corner `boxes` `[n, 4]` into an RGB `picture`, the first on top. A caption is a list of words.

    With `tidy`, a caption is left out where it would cover another or dwarf its box. With `steady`, as a
    video needs, the lettering's size does not depend on the boxes.
    """
    height, width = picture.shape[:2]
    # Lettering grows with the picture, but not so far that it buries small objects.
    typical_side = float(np.median(boxes[:, 2:] - boxes[:, :2])) if len(boxes) and not steady else math.inf
    size = round(max(min((height + width) / 85, typical_side / 7), SMALLEST_LETTERS, 4 * (thickness or 0)))
    thickness = thickness or round(size / 7)
    corners = np.rint(boxes).clip(0, [width - 1, height - 1] * 2).astype(int).tolist()
    colours = [class_colour(int(number)) for number in classes]
    for (x1, y1, x2, y2), colour in zip(corners[::-1], colours[::-1], strict=True):
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, thickness)
    covered = np.zeros((height, width), bool)
    placed = []
    for (x1, y1, x2, _), colour, words in zip(corners, colours, captions, strict=True):
        if not words:
            continue
        ink = np.hstack([lettering(word, size) for word in words])[:height, :width]
        top, left = y1 - len(ink) if y1 >= len(ink) else y1, x1 - thickness // 2
        top, left = min(top, height - len(ink)), max(min(left, width - ink.shape[1]), 0)
        area = np.s_[top : top + len(ink), left : left + ink.shape[1]]
        if not (tidy and (covered[area].any() or ink.shape[1] > 3 * (x2 - x1))):
            covered[area] = True
            placed.append((area, ink, colour))
    for area, ink, colour in reversed(placed):
        picture[area] = _tag(ink, colour)


def _tag(ink: np.ndarray, colour: Colour) -> np.ndarray:
    """Lettering in black or white, whichever reads better on `colour`."""
    text = 0 if 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 140 else 255
    ground = np.array(colour, np.float32)
    return (ground + (text - ground) * (ink[..., None] / np.float32(255))).astype(np.uint8)


def captions_for(
    classes: np.ndarray, names: Sequence[str] | None, scores: np.ndarray | None
) -> list[list[str]]:
    """Each box's name and score, leaving out whichever is None."""
    return [
        [
            *([] if names is None else [names[int(number)]]),
            *([] if scores is None else [f"{scores[row]:.2f}"]),
        ]
        for row, number in enumerate(classes)
    ]


def draw_sheet(
    images: Sequence[np.ndarray],
    boxes: Sequence[np.ndarray],
    classes: Sequence[np.ndarray],
    names: Sequence[str],
    scores: Sequence[np.ndarray] | None = None,
) -> Image.Image:
    """The first 16 RGB `images` side by side, with corner `boxes` in each one's pixels, over a legend.

    Small pictures are enlarged before anything is drawn, and no caption covers another.
    """
    count = min(len(images), MAX_TILES)
    columns = max(math.ceil(math.sqrt(count)), 1)
    side = min(SHEET_WIDTH // columns - GAP, LARGEST_TILE)
    tiles = []
    for index, image in enumerate(images[:count]):
        gain = side / max(image.shape[:2])
        size = [max(round(length * gain), 1) for length in image.shape[1::-1]]
        tile = cv2.resize(
            np.ascontiguousarray(image), size, interpolation=cv2.INTER_AREA if gain < 1 else cv2.INTER_LINEAR
        )
        captions = captions_for(classes[index], names, None if scores is None else scores[index])
        draw_boxes(tile, np.reshape(boxes[index], (-1, 4)) * gain, classes[index], captions, 2, tidy=True)
        tiles.append(tile)
    seen = Counter(int(number) for numbers in classes[:count] for number in numbers)
    legend = [
        _tag(lettering(names[number], LEGEND_SIZE), class_colour(number))
        for number in sorted(number for number, _ in seen.most_common(MAX_LEGEND))
    ]
    width = columns * (side + GAP) + GAP
    rows = [tiles[start : start + columns] for start in range(0, count, columns)]
    return _paste([*rows, *_wrapped(legend, width)], width)


def _wrapped(pieces: list[np.ndarray], width: int) -> list[list[np.ndarray]]:
    rows: list[list[np.ndarray]] = []
    for piece in pieces:
        if not rows or sum(each.shape[1] + GAP for each in (*rows[-1], piece)) > width:
            rows.append([])
        rows[-1].append(piece)
    return rows


def _paste(rows: list[list[np.ndarray]], width: int) -> Image.Image:
    heights = [max(map(len, row)) + GAP for row in rows]
    sheet = Image.new("RGB", (width, sum(heights) + GAP), "white")
    for index, row in enumerate(rows):
        left = GAP
        for piece in row:
            sheet.paste(Image.fromarray(piece), (left, GAP + sum(heights[:index])))
            left += piece.shape[1] + GAP
    return sheet
