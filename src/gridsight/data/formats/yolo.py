"""YOLO text labels: a file for each image, with a row `class x y width height` for each object."""

import re
from array import array
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from gridsight.data.formats.layout import child, contents, suffix
from gridsight.data.formats.raw import (
    FILES_PER_ROUND,
    MAX_LABELS_PER_IMAGE,
    ROW,
    TOO_MANY_LABELS,
    RawDataset,
    RawSplit,
    read_each,
)
from gridsight.data.names import MAX_CLASSES, placeholder_names, tidy_name
from gridsight.documents import MEGABYTE, FileError, decode_lines, read_bytes

MAX_LABEL_FILE_BYTES = 16 * MEGABYTE
# A box may overshoot the image by a whole image. Anything further out is taken for pixels.
_MAX_OVERSHOOT = 1.0


class _RowError(FileError):
    def __init__(self, file: str, reason: str, line: int | None, kind: str) -> None:
        super().__init__(file, reason, line)
        self.kind, self.args = kind, (file, reason, line, kind)


def read_yolo(
    root: str,
    splits: dict[str, RawSplit],
    tasks: Collection[str],
    names: list[str] | None,
    keypoint_columns: int = 0,
) -> RawDataset:
    """Fill in the labels of `tasks`. With no `names`, every split is read to count the classes."""
    for task, split in splits.items():
        if task in tasks or names is None:
            _read_labels(split, len(names) if names else None, keypoint_columns)
    if names is None:
        names = placeholder_names(
            1 + max(int(split.rows["class"].max(initial=0)) for split in splits.values())
        )
    return RawDataset(root, names, splits)


def names_near(folders: Sequence[str]) -> list[str] | None:
    """The class names in the first `.names` or `classes.txt` file in these folders: one on each line."""
    for folder in dict.fromkeys(folders):
        lists = sorted(name.lower() for name in contents(folder)[0] if suffix(name) in (".names", ".labels"))
        if len(lists) > 1:
            raise FileError(folder, f"holds several lists of classes ({', '.join(lists)}). Keep one there.")
        if path := child(folder, *lists, "classes.txt", "labels.txt"):
            return read_names(path)
    return None


def read_names(path: str) -> list[str]:
    names = list(map(tidy_name, decode_lines(read_bytes(path, MAX_LABEL_FILE_BYTES), path)))
    while names and not names[-1]:
        names.pop()
    if not 0 < len(names) <= MAX_CLASSES:
        raise FileError(path, f"must name between 1 and {MAX_CLASSES:,} classes, one on each line.")
    if "" in names:
        reason = "is blank, so the numbers of the classes after it are in doubt. Remove the line, or name it."
        raise FileError(path, reason, names.index("") + 1)
    return names


def _read_labels(split: RawSplit, class_count: int | None, keypoint_columns: int) -> None:
    files = enumerate(read_each(_read_numbers, split.label_files, f"Reading {split.name} labels"))
    batches = [split.rows]
    # Arrays for a batch of files at a time: NumPy is slow on one small file, and polygons are large.
    while batch := list(islice(files, FILES_PER_ROUND)):
        images, line_counts, widths, values = array("q"), array("q"), array("q"), array("d")
        for image, result in batch:
            if isinstance(result, FileError):
                split.reject(image, getattr(result, "kind", "bad_label_file"), result)
            elif result:
                images.append(image)
                line_counts.append(len(result[0]))
                widths.extend(result[0])
                values.extend(result[1])
        columns = (np.asarray(column) for column in (images, line_counts, widths, values))
        batches.append(_rows(split, class_count, keypoint_columns, *columns))
    split.rows = np.concatenate(batches)


def _read_numbers(path: str) -> tuple[array, array]:
    """How many numbers each line of a label file holds, and all the numbers."""
    data = read_bytes(path, MAX_LABEL_FILE_BYTES)
    if len(data) > MAX_LABELS_PER_IMAGE and _has_too_many_lines(data):
        raise _RowError(path, TOO_MANY_LABELS, None, "too_many_labels")
    try:
        values = array("d", list(map(float, data.split())))
        return array("q", list(map(len, map(bytes.split, data.splitlines())))), values
    except ValueError:
        return _read_typed_numbers(decode_lines(data, path), path)


def _has_too_many_lines(data: bytes) -> bool:
    """Counted without splitting, and with room for blank lines. The exact limit is applied later."""
    return max(data.count(b"\n"), data.count(b"\r")) > 4 * MAX_LABELS_PER_IMAGE


def _read_typed_numbers(lines: list[str], path: str) -> tuple[array, array]:
    """The same for text with a byte order mark, comments, or commas between or within the numbers."""
    widths, values = array("q"), array("d")
    for number, line in enumerate(lines, 1):
        words = line.partition("#")[0].replace(";", " ").split()
        if len(words) == 1:
            words = words[0].rstrip(",").split(",") if words[0].strip(",") else []
        for word in words:
            try:
                values.append(float(re.sub(r"(?<=\d),(?=\d)", ".", word).removesuffix(",")))
            except ValueError:
                reason = (
                    f"holds {word[:40]!r}. A row is five numbers: class, centre x, centre y, width, height."
                )
                raise _RowError(path, reason, number, "not_a_number") from None
        widths.append(len(words))
    return widths, values


def _rows(
    split: RawSplit,
    class_count: int | None,
    keypoint_columns: int,
    images: np.ndarray,
    line_counts: np.ndarray,
    widths: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """The sound `ROW`s among some files' lines. Line j holds the next `widths[j]` of `values`."""
    filled = np.flatnonzero(widths)
    rows = np.zeros(len(filled), ROW)
    if not len(rows):
        return rows
    rows["image"] = np.repeat(images, line_counts)[filled]
    rows["line"] = filled + 1 - np.repeat(np.cumsum(line_counts) - line_counts, line_counts)[filled]
    widths = widths[filled]
    starts = np.cumsum(widths) - widths
    classes = values[starts]
    is_box = (widths == 5) | (widths == 5 + keypoint_columns)
    is_outline = ~is_box & (widths >= 7) & (widths % 2 == 1) & (keypoint_columns == 0)
    finite = np.logical_and.reduceat(np.isfinite(values), starts)
    values = np.nan_to_num(values).clip(-1e30, 1e30)

    numbers = np.zeros((len(rows), 4))
    numbers[is_box] = values[starts[is_box, None] + np.arange(1, 5)]
    rows["corners"] = np.hstack([numbers[:, :2] - numbers[:, 2:] / 2, numbers[:, :2] + numbers[:, 2:] / 2])
    if is_outline.any():
        in_outline = np.repeat(is_outline, widths)
        in_outline[starts] = False
        points, counts = values[in_outline].reshape(-1, 2), widths[is_outline] // 2
        firsts = np.cumsum(counts) - counts
        numbers[is_outline] = np.hstack([side.reduceat(points, firsts) for side in (np.minimum, np.maximum)])
        rows["corners"][is_outline] = numbers[is_outline]

    limit = class_count or MAX_CLASSES
    checks = {
        "column_count": (
            is_box | is_outline,
            "has {width} columns. A row is class, centre x, centre y, width and height, or a class and three "
            "or more x y points; remove anything else, such as a confidence.",
        ),
        "not_a_number": (finite, "holds NaN or infinity. Correct or remove the row."),
        "bad_class": (
            (classes >= 0) & (classes < limit) & (classes == np.floor(classes)),
            "has class {number:g}, but the classes are 0 to {last:,}. Correct the row, or name the class.",
        ),
        "pixel_coordinates": (
            (np.abs(numbers - 0.5) <= 0.5 + _MAX_OVERSHOOT).all(1),
            "holds {furthest:g}, but coordinates are fractions from 0 to 1. If these are pixels, divide x "
            "and width by the image's width, and y and height by its height.",
        ),
    }
    sound = np.ones(len(rows), bool)
    for kind, (passed, wording) in checks.items():
        failed = np.flatnonzero(sound & ~passed)

        def message(index: int, failed: np.ndarray = failed, wording: str = wording) -> str:
            row = failed[index]
            furthest = max(numbers[row], key=abs)
            return wording.format(width=widths[row], number=classes[row], last=limit - 1, furthest=furthest)

        split.reject_rows(rows[failed], kind, message)
        sound &= passed
    rows = rows[sound]
    rows["class"] = classes[sound]
    return rows
