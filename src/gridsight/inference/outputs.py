"""Writing a prediction run's pictures, videos, labels, crops and table, in YOLOv5's layout."""

import csv
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

import cv2
import numpy as np

from gridsight.console import say
from gridsight.errors import GridsightError, InputError
from gridsight.inference.class_names import folder_names, printable, spreadsheet_text
from gridsight.inference.detections import Detections
from gridsight.inference.frames import ffmpeg_name
from gridsight.inference.labels import label_text

WRITTEN_AS_THEY_CAME = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff")
CROP_GAIN, CROP_MARGIN = 1.02, 10  # a crop's side is the box's times the first, plus the second in pixels
MAX_THICKNESS = 200


@dataclass(frozen=True)
class Saving:
    """What to write, and how to draw."""

    pictures: bool
    labels: bool
    scores: bool  # in the label files
    corners: bool  # in the label files, in place of centre and size
    table: bool
    crops: bool
    line_thickness: int | None
    hide_labels: bool
    hide_conf: bool

    def __post_init__(self) -> None:
        if self.line_thickness is not None and not 0 < self.line_thickness <= MAX_THICKNESS:
            raise InputError(
                f"--line-thickness must be from 1 to {MAX_THICKNESS}, not {self.line_thickness}."
            )

    @property
    def anything(self) -> bool:
        return self.pictures or self.labels or self.table or self.crops


class Writer:
    """Writes in threads. `add` waits only when they fall behind, and raises what they met."""

    def __init__(
        self, folder: Path, saving: Saving, stems: Mapping[str, str], names: Sequence[str], threads: int
    ) -> None:
        self._folder, self._saving, self._stems, self._threads = folder, saving, stems, threads
        self._crop_folders = [folder / "crops" / name for name in folder_names(names)] if saving.crops else []
        self._pending: deque[Future[None]] = deque()
        self._video: tuple[str, cv2.VideoWriter] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._note_renames()
            if self._saving.labels:
                (self._folder / "labels").mkdir(exist_ok=True)
            if self._saving.table:
                self._table = csv.writer(stack.enter_context(_csv_file(self._folder / "predictions.csv")))
                self._table.writerow(["Image Name", "Prediction", "Confidence"])
            stack.callback(self._end_video)
            self._any_order = stack.enter_context(ThreadPoolExecutor(self._threads))
            self._in_order = stack.enter_context(ThreadPoolExecutor(1))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._cleanup.close()
        for written in [] if failure else self._pending:
            written.result()

    def add(self, found: Detections, rate: float) -> None:
        """Write one image, or one frame of a video with `rate` frames a second."""
        path = str(found.image)
        stem, suffix = self._stems[path], Path(path).suffix
        worst_first = found[::-1]  # YOLOv5's order in every file
        if self._saving.table:
            rows = zip(worst_first.names, worst_first.scores, strict=True)
            self._table.writerows(
                [spreadsheet_text(stem + suffix), spreadsheet_text(name), f"{score:.2f}"]
                for name, score in rows
            )
        pool = self._any_order if found.frame is None else self._in_order
        self._pending.append(pool.submit(self._write, found, stem, suffix, rate))
        if len(self._pending) > 2 * self._threads + 2:
            self._pending.popleft().result()

    def _note_renames(self) -> None:
        renamed = [(path, stem) for path, stem in self._stems.items() if stem != Path(path).stem]
        if renamed:
            with _csv_file(self._folder / "renamed.csv") as file:
                csv.writer(file).writerows(
                    [("Input", "Saved As"), *(map(spreadsheet_text, row) for row in renamed)]
                )
            say(
                printable(
                    f"Some inputs share a name: {renamed[0][0]} is saved as {renamed[0][1]}. See renamed.csv."
                )
            )

    def _write(self, found: Detections, stem: str, suffix: str, rate: float) -> None:
        saving, picture = self._saving, found.pixels
        assert picture is not None
        own = stem if found.frame is None else f"{stem}_{found.frame}"
        if saving.labels:
            self._write_labels(found[::-1], own)
        if saving.crops:
            self._write_crops(found[::-1], picture, own)
        if not saving.pictures:
            return
        picture = picture.copy()
        found.draw_into(picture, saving.line_thickness, saving.hide_labels, saving.hide_conf)
        if found.frame is None:
            suffix = suffix if suffix.lower() in WRITTEN_AS_THEY_CAME else ".png"
            fresh(self._folder / f"{stem}{suffix}").write_bytes(_encoded(picture, suffix))
        else:
            video: Any = self._video_for(stem, rate, found.size)
            if video.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)) is False:  # OpenCV 4 gives None
                raise GridsightError(f"Could not add frame {found.frame} to {stem}.mp4. Check the disk.")

    def _write_labels(self, found: Detections, stem: str) -> None:
        path = fresh(self._folder / "labels" / f"{stem}.txt")
        if len(found):
            scores = found.scores if self._saving.scores else None
            path.write_text(
                label_text(found.boxes.round(), found.classes, scores, found.size, not self._saving.corners)
            )

    def _write_crops(self, found: Detections, picture: np.ndarray, stem: str) -> None:
        low, high = found.boxes[:, :2].round(), found.boxes[:, 2:].round()
        margin = ((high - low) * (CROP_GAIN - 1) + CROP_MARGIN) / 2
        corners = np.hstack((low - margin, high + margin)).clip(0).astype(int).tolist()
        written = Counter[int]()
        for (left, top, right, bottom), number in zip(corners, found.classes.tolist(), strict=True):
            content, folder = _encoded(picture[top:bottom, left:right], ".jpg"), self._crop_folders[number]
            folder.mkdir(parents=True, exist_ok=True)
            while True:  # an input may itself be called `stem-2`
                written[number] += 1
                ending = f"-{written[number]}" if written[number] > 1 else ""
                with suppress(FileExistsError), (folder / f"{stem}{ending}.jpg").open("xb") as file:
                    file.write(content)
                    break

    def _video_for(self, stem: str, rate: float, size: tuple[int, int]) -> cv2.VideoWriter:
        if self._video is None or self._video[0] != stem:
            self._end_video()
            path = fresh(self._folder / f"{stem}.mp4")
            self._video = (
                stem,
                cv2.VideoWriter(
                    ffmpeg_name(path),
                    cv2.CAP_FFMPEG,
                    cv2.VideoWriter.fourcc(*"mp4v"),
                    round(rate, 2) or rate,
                    size,
                ),
            )
            if not self._video[1].isOpened():
                raise GridsightError(f"Could not write the video {path}. Check the disk, or pass --nosave.")
        return self._video[1]

    def _end_video(self) -> None:
        if self._video:
            self._video[1].release()


def fresh(path: Path) -> Path:
    """`path`, with what an earlier run left there removed. It may be a link to another file."""
    path.unlink(missing_ok=True)
    return path


def _csv_file(path: Path) -> TextIO:
    return fresh(path).open("w", encoding="utf-8", errors="replace", newline="")


def _encoded(picture: np.ndarray, suffix: str) -> memoryview:
    done, content = cv2.imencode(suffix.lower(), cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
    if not done:
        raise GridsightError(
            f"A picture of {picture.shape[1]} x {picture.shape[0]} cannot be saved as {suffix}."
        )
    return content.data
