"""Checking a split's labels against its images, and putting right what has only one meaning."""

import os

import numpy as np

from gridsight.data.dataset import Split
from gridsight.data.formats.raw import MAX_LABELS_PER_IMAGE, TOO_MANY_LABELS, RawSplit, read_each, stem
from gridsight.data.headers import image_size
from gridsight.documents import FileError

_ROUNDING = 1.5e-4  # overshoot, as a fraction, that labels with four decimals show for no other reason
_SMALLEST = 1e-7  # the least side, as a fraction, that float32 tells from none


def clean(raw: RawSplit) -> Split:
    """The sound images and labels of `raw`. Whatever is changed or left out is added to its findings."""
    sizes = _measure(raw)
    rows = raw.rows[np.argsort(raw.rows["image"], kind="stable")]
    _reject_unsound(raw, rows)
    if raw.stated_sizes is not None:
        frames = _frames(raw, rows, raw.stated_sizes, sizes)
        rows["corners"] /= np.tile(frames, 2)[rows["image"]]
    sound = np.ones(len(raw.images), bool)
    sound[list(raw.faulty)] = False
    rows = _tidied(raw, rows[sound[rows["image"]]])

    kept = np.flatnonzero(sound).tolist()
    for index in kept:
        if not raw.label_files[index]:
            raw.note("background", "has no label file, and is taken to show no objects.", raw.images[index])
    low, high = rows["corners"][:, :2], rows["corners"][:, 2:]
    return Split(
        name=raw.name,
        images=[raw.images[index] for index in kept],
        sizes=sizes[sound],
        offsets=np.append(np.searchsorted(rows["image"], kept), len(rows)).astype(np.int64),
        classes=rows["class"].copy(),
        boxes=np.hstack([(low + high) / 2, high - low], dtype=np.float32),
        ignored=rows["ignored"].copy(),
        crowd=rows["crowd"].copy(),
        label_files=[raw.label_files[index] for index in kept],
        lines=rows["line"].copy(),
        image_ids=[raw.image_ids[index] if raw.image_ids else _stem_id(raw.images[index]) for index in kept],
    )


def _stem_id(image: str) -> int | str:
    name = stem(image)
    return int(name) if name.isascii() and name.isdigit() else name


def _measure(raw: RawSplit) -> np.ndarray:
    """int32 [I, 2]: each image's width and height, or zeros for one that cannot be used."""
    sizes: list[int] = []
    for index, size in enumerate(read_each(image_size, raw.images, f"Checking {raw.name} images")):
        if isinstance(size, FileError):
            raw.reject(index, "unreadable_image" if os.path.lexists(size.file) else "missing_image", size)
        sizes += size if isinstance(size, tuple) else (0, 0)
    return np.array(sizes, np.int32).reshape(-1, 2)


def _reject_unsound(raw: RawSplit, rows: np.ndarray) -> None:
    corners = rows["corners"]
    finite = (np.abs(corners) < 1e30).all(1)
    raw.reject_rows(
        rows[~finite], "not_a_number", lambda _: "holds NaN or infinity. Correct or remove the box."
    )
    raw.reject_rows(
        rows[finite & (corners[:, 2:] < corners[:, :2]).any(1)],
        "negative_size",
        lambda _: "has a negative width or height. Correct or remove the box.",
    )
    corners[~finite] = 0
    for image in np.flatnonzero(np.bincount(rows["image"]) > MAX_LABELS_PER_IMAGE).tolist():
        raw.reject(image, "too_many_labels", FileError(raw.images[image], TOO_MANY_LABELS))


def _frames(raw: RawSplit, rows: np.ndarray, stated: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """float [I, 2]: the width and height within which each image's pixel coordinates were measured."""
    known = ((stated >= 1) & (stated < 2**31)).all(1) & sizes.all(1)
    frames = np.where(known.reshape(-1, 1), stated, np.maximum(sizes, 1))
    for image in np.flatnonzero(known & (frames != sizes).any(1)).tolist():
        (width, height), (said_width, said_height) = sizes[image].tolist(), frames[image].tolist()
        told = (
            f"says that {os.path.basename(raw.images[image])!r} is {said_width:g}x{said_height:g}, "
            f"but shown upright it is {width}x{height}"
        )
        # The same shape to within a pixel of the smaller picture
        if abs(width * said_height - height * said_width) <= max(width, height, said_width, said_height):
            raw.note("resized", f"{told}; its boxes are scaled to fit.", raw.label_files[image])
        else:
            reason = f"{told}. If the boxes fit the image as it is, correct the size; if not, label it again."
            raw.reject(image, "size_mismatch", FileError(raw.label_files[image], reason))

    corners = rows["corners"]
    in_pixels = np.zeros(len(sizes), bool)
    in_pixels[rows["image"][(corners > 1.5).any(1)]] = True
    raw.reject_rows(
        rows[~in_pixels[rows["image"]] & (corners % 1 != 0).any(1)],
        "fraction_coordinates",
        lambda _: "has a box in fractions, but this format counts pixels. Multiply by the image's size.",
    )
    return frames


def _tidied(raw: RawSplit, rows: np.ndarray) -> np.ndarray:
    """`rows` without repeats and empty boxes, clipped to the image."""
    corners = rows["corners"]
    repeated = _repeated(rows)
    empty = (corners[:, 2:] - corners[:, :2] < _SMALLEST).any(1)
    overshoot = ((corners < -_ROUNDING) | (corners > 1 + _ROUNDING)).any(1)
    corners.clip(0, 1, out=corners)
    outside = (corners[:, 2:] - corners[:, :2] < _SMALLEST).any(1)
    keep = ~(repeated | outside)
    for kind, chosen, message in (
        ("duplicate", repeated, "repeats an earlier label, and counts once."),
        ("zero_area", empty & ~repeated, "has no width or no height, and is dropped."),
        ("outside", outside & ~empty & ~repeated, "lies wholly outside the image, and is dropped."),
        ("clipped", overshoot & keep, "reaches past the image's edge, and is clipped."),
    ):
        for image, line in zip(rows["image"][chosen].tolist(), rows["line"][chosen].tolist(), strict=True):
            raw.note(kind, message, raw.label_files[image], line)
    return rows[keep]


def _repeated(rows: np.ndarray) -> np.ndarray:
    """bool [N]: the rows that equal an earlier one."""
    columns = [rows["image"], rows["class"], rows["ignored"], *(rows["corners"] + 0.0).view(np.uint64).T]
    # One sort of a hash finds the few rows that can be repeats, far sooner than sorting by every column.
    hashes = np.zeros(len(rows), np.uint64)
    for column in columns:
        hashes = (hashes ^ (hashes >> np.uint64(29)) ^ column.astype(np.uint64)) * np.uint64(
            0x9E3779B97F4A7C15
        )
    ordered = np.sort(hashes)
    suspects = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    table = np.stack([column[suspects].astype(np.uint64) for column in columns], axis=1)
    repeated = np.zeros(len(rows), bool)
    repeated[suspects] = True
    repeated[suspects[np.unique(table, axis=0, return_index=True)[1]]] = False
    return repeated
