"""Augmentation as a plan: which images, one matrix each, colour gains. Labels and pixels both follow it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from gridsight.boxes import to_centred, to_corners
from gridsight.data.dataset import Split

MIN_SIDE, MAX_ASPECT, MIN_AREA_LEFT = 2, 100, 0.1
# Where each of a mosaic's images has its top left corner: at the meeting point, less this much of its size.
QUADRANTS = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
# The uniform numbers behind one scene, by use.
DICE = np.dtype(
    [
        ("mosaic", float),
        ("mixup", float),
        ("partners", float, 3),
        ("quadrant", float),
        ("meeting", float, 2),
        ("perspective", float, 2),
        ("angle", float),
        ("zoom", float),
        ("shear", float, 2),
        ("shift", float, 2),
        ("flip", float, 2),
        ("colour", float, 3),
        ("blend", float),
    ]
)


@dataclass(frozen=True)
class Augmentation:
    """The `--hyp` values of the same names."""

    mosaic: float = 1.0
    mixup: float = 0.0
    scale: float = 0.5
    translate: float = 0.1
    degrees: float = 0.0
    shear: float = 0.0
    perspective: float = 0.0
    hsv_h: float = 0.015
    hsv_s: float = 0.7
    hsv_v: float = 0.4
    fliplr: float = 0.5
    flipud: float = 0.0

    @classmethod
    def from_hyp(cls, hyp: Mapping[str, float]) -> "Augmentation":
        return cls(**{field.name: hyp[field.name] for field in fields(cls) if field.name in hyp})


@dataclass(frozen=True)
class Plan:
    """How to make `B` outputs from `S` scenes. A scene is up to 4 images on a grey square canvas, warped.

    Scene `i < B` makes output `i`, and any further scene is blended into one. Coordinates are pixels,
    with whole numbers on the pixels' edges.
    """

    size: tuple[int, int]  # an output's width and height
    canvas: int  # the canvas's side
    sources: np.ndarray  # [S, 4] index of each image, or -1
    origins: np.ndarray  # [S, 4, 2] its top left corner, which may lie off the canvas
    windows: np.ndarray  # [S, 4, 4] the corners of the part that lies on the canvas; empty for -1
    matrices: np.ndarray  # [S, 3, 3] canvas to output, flips included
    zoom: np.ndarray  # [S] the scale that the matrix holds
    outputs: np.ndarray  # [S] the output that a scene goes into
    blend: np.ndarray  # [S - B] the share of each further scene in its output
    gains: np.ndarray  # [B, 3] factors for hue, saturation and value


@dataclass(frozen=True)
class WarpedLabels:
    """The `n` labels of all the images in a plan."""

    label: np.ndarray  # [n] row in the split
    in_view: np.ndarray  # [n] bool: some of the box is in the output
    kept: np.ndarray  # [n] bool
    rows: np.ndarray  # [kept, 6] float32: output, class, then the centred box as fractions of the output


def scaled_sizes(split: Split, long_side: int) -> np.ndarray:
    """Each image's width and height as training stores it: `[I, 2]` int64."""
    sizes = split.sizes.astype(np.int64)
    return -(-sizes * long_side // sizes.max(1, keepdims=True))  # `images.scaled_size`, for all at once


def roll_dice(random: np.random.Generator, outputs: int) -> np.ndarray:
    """All the chance behind `outputs` outputs: `[outputs, 2]` of `DICE`, a scene and the one to mix in."""
    dice = random.random((outputs, 2 * DICE.itemsize // 8)).view(DICE)
    dice["blend"] = random.beta(32, 32, (outputs, 1))
    return dice


def draw_plan(
    dice: np.ndarray,
    images: np.ndarray,
    partners: np.ndarray,
    sizes: np.ndarray,
    settings: Augmentation,
    long_side: int,
    size: tuple[int, int] | None = None,
    resize: float = 1.0,
) -> Plan:
    """Plan one output for each of `images` `[B]`, with mosaic partners drawn from `partners`.

    `sizes` is `scaled_sizes(split, long_side)`. Outputs are `long_side` square unless `size` gives their
    width and height, and everything in them is scaled by `resize`.
    """
    size = size or (long_side, long_side)
    first = dice[:, 0]
    mosaic = first["mosaic"] < settings.mosaic
    mixed = np.flatnonzero(mosaic & (first["mixup"] < settings.mixup))
    outputs = np.concatenate((np.arange(len(images)), mixed))
    scenes = np.concatenate((first, dice[mixed, 1]))
    scenes["flip"] = first["flip"][outputs]

    def partner(chance: np.ndarray) -> np.ndarray:
        return partners[(chance * len(partners)).astype(int)]

    own = np.concatenate((images, partner(dice[mixed, 1]["mixup"])))
    others = np.where(mosaic[outputs, None], partner(scenes["partners"]), -1)
    turn = (np.arange(4) + (scenes["quadrant"] * 4).astype(int)[:, None]) % 4
    sources = np.take_along_axis(np.column_stack((own, others)), turn, 1)

    extents = sizes[sources] * (sources >= 0)[..., None]
    meeting = ((0.5 + scenes["meeting"]) * long_side).astype(int)[:, None]
    origins = np.where(mosaic[outputs, None, None], meeting - QUADRANTS * extents, long_side - extents // 2)
    windows = np.concatenate((origins, origins + extents), -1).clip(0, 2 * long_side)

    zoom = (1 + _within(scenes["zoom"], settings.scale)) * resize
    matrices = _matrices(scenes, zoom, settings, long_side, np.array(size))
    gains = 1 + _within(first["colour"], np.array([settings.hsv_h, settings.hsv_s, settings.hsv_v]))
    blend = first["blend"][mixed]
    return Plan(size, 2 * long_side, sources, origins, windows, matrices, zoom, outputs, blend, gains)


def _within(chance: np.ndarray, reach: float | np.ndarray) -> np.ndarray:
    return (2 * chance - 1) * reach


def _matrices(
    scenes: np.ndarray, zoom: np.ndarray, settings: Augmentation, canvas_centre: int, size: np.ndarray
) -> np.ndarray:
    centre, tilt, turn, shear, shift, flip = np.tile(np.eye(3), (6, len(scenes), 1, 1))
    x, y = 0, 1
    centre[:, :2, 2] = -canvas_centre
    tilt[:, 2, :2] = _within(scenes["perspective"], settings.perspective)
    angle = np.radians(_within(scenes["angle"], settings.degrees))
    turn[:, x, x] = turn[:, y, y] = zoom * np.cos(angle)
    turn[:, x, y], turn[:, y, x] = zoom * np.sin(angle), -zoom * np.sin(angle)
    shear[:, [x, y], [y, x]] = np.tan(np.radians(_within(scenes["shear"], settings.shear)))
    shift[:, :2, 2] = (0.5 + _within(scenes["shift"], settings.translate)) * size
    flipped = scenes["flip"] < (settings.fliplr, settings.flipud)
    flip[:, [x, y], [x, y]] = 1 - 2 * flipped
    flip[:, :2, 2] = flipped * size
    return flip @ shift @ shear @ turn @ tilt @ centre


def warp_labels(plan: Plan, split: Split, sizes: np.ndarray, keep_small: bool = True) -> WarpedLabels:
    """Move the labels as the plan moves their pixels, and drop those that cropping leaves too little of.

    YOLOv5 also drops a box that was tiny or thin all along, and so does this without `keep_small`.
    """
    scene, tile = np.nonzero(plan.sources >= 0)
    images = plan.sources[scene, tile]
    counts = split.offsets[images + 1] - split.offsets[images]
    label = np.arange(counts.sum()) + np.repeat(split.offsets[images] - (counts.cumsum() - counts), counts)
    scene, tile, images = (np.repeat(values, counts) for values in (scene, tile, images))

    whole = split.boxes[label] * np.tile(sizes[images], 2)
    on_canvas = (to_corners(whole) + np.tile(plan.origins[scene, tile], 2)).clip(0, plan.canvas)
    corners = np.ones((len(label), 3, 4))
    corners[:, 0], corners[:, 1] = on_canvas[:, [0, 2, 2, 0]], on_canvas[:, [1, 1, 3, 3]]
    corners = plan.matrices[scene] @ corners
    depth = corners[:, 2:]
    points = corners[:, :2] / np.maximum(depth, 1e-9)
    limits = np.tile(plan.size, 2)
    boxes = to_centred(np.concatenate((points.min(2), points.max(2)), 1).clip(0, limits))

    zoom = plan.zoom[scene, None]
    area, full_area = boxes[:, 2:].prod(1), (to_centred(on_canvas)[:, 2:] * zoom).prod(1)
    # A corner behind the horizon of a strong perspective has no place in the picture.
    in_view = (area > 0) & (full_area > 0) & (depth > 0).all((1, 2))
    sliver = _is_sliver(boxes[:, 2:])
    if keep_small:
        born_so = _is_sliver(whole[:, 2:] * zoom)
        # A box that cropping barely touched did not become a sliver by it.
        sliver &= ~born_so & (area < 0.5 * (whole[:, 2:] * zoom).prod(1))
    kept = in_view & (area > MIN_AREA_LEFT * full_area) & ~sliver
    rows = np.column_stack((plan.outputs[scene], split.classes[label], boxes / limits))[kept]
    return WarpedLabels(label, in_view, kept, rows.astype(np.float32))


def _is_sliver(sizes: np.ndarray) -> np.ndarray:
    short, long = sizes.min(1), sizes.max(1)
    return (short <= MIN_SIDE) | (long >= MAX_ASPECT * short)
