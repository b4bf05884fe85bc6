"""`gridsight predict` as a function."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gridsight.console import progress, say
from gridsight.documents import FileError
from gridsight.errors import InputError
from gridsight.files import new_run_folder
from gridsight.inference.class_names import printable
from gridsight.inference.detections import Detections
from gridsight.inference.frames import promised_frames, read_frames
from gridsight.inference.loading import load
from gridsight.inference.naming import unique_stems
from gridsight.inference.outputs import Saving, Writer
from gridsight.inference.sources import Source, find_sources
from gridsight.inference.threads import read_ahead
from gridsight.padding.amounts import is_listed, whole_number


@dataclass
class PredictionRun:
    folder: Path | None  # None if nothing was to be saved
    images: int = 0  # a video's frames included
    detections: int = 0
    unreadable: list[str] = field(default_factory=list)


def predict(
    weights: str | Path,
    source: Any,
    *,
    device: Any = None,
    vid_stride: int = 1,
    nosave: bool = False,
    save_txt: bool = False,
    save_conf: bool = False,
    save_format: int = 0,
    save_csv: bool = False,
    save_crop: bool = False,
    line_thickness: int | None = None,
    hide_labels: bool = False,
    hide_conf: bool = False,
    project: str | Path = "runs/detect",
    name: str = "exp",
    exist_ok: bool = False,
    each: Callable[[Detections], None] | None = None,
    **options: Any,
) -> PredictionRun:
    """Detect objects in files or from a camera, and write the results into a run folder.

    Keywords are the command's flags; `options` are those of `model.predict`. `each` is called with every
    image's detections, in order. An unreadable file is named on standard error, and the rest go on.
    """
    given = list(source) if is_listed(source) else [source]
    sources = find_sources(given)
    whole_number("--vid-stride", vid_stride, least=1)
    saving = Saving(
        not nosave,
        save_txt,
        save_conf,
        save_format == 1,
        save_csv,
        save_crop,
        line_thickness,
        hide_labels,
        hide_conf,
    )
    if saving.anything and exist_ok:
        _refuse_inputs_within(Path(project) / name, [*map(str, given), *(one.path for one in sources)])
    model = load(weights, device)
    predictor = model.predictor(**options)
    run = PredictionRun(new_run_folder(project, name, exist_ok) if saving.anything else None)
    say(f"Predicting at {predictor.size[0]} x {predictor.size[1]} on {predictor.engine.device}.")
    live = sources[0].kind == "camera"
    with ExitStack() as stack:
        stack.callback(_say_totals, run)  # also after Ctrl-C, which is how a camera is stopped
        writer = run.folder and stack.enter_context(
            Writer(run.folder, saving, _stems(sources), model.names, predictor.threads)
        )
        frames = read_frames(sources, vid_stride)
        if any(one.kind == "video" for one in sources):
            frames = read_ahead(frames, 4)
        stack.enter_context(closing(frames))
        advance = stack.enter_context(progress("Predicting", _expected_frames(sources, vid_stride)))
        for frame, found in stack.enter_context(closing(predictor.run(frames, overlap=not live))):
            if isinstance(found, FileError):
                say(f"gridsight: {printable(str(found))}")
                run.unreadable.append(found.file)
            else:
                run.images, run.detections = run.images + 1, run.detections + len(found)
                if each:
                    each(found)
                if writer:
                    writer.add(found, frame.rate)
            advance()
    return run


def _expected_frames(sources: Sequence[Source], stride: int) -> int | None:
    counts = [1 if each.kind == "image" else promised_frames(each) // stride for each in sources]
    return sum(counts) or None


def _refuse_inputs_within(folder: Path, inputs: Iterable[str]) -> None:
    inside = os.path.join(os.path.realpath(folder), "")
    for path in inputs:
        link = os.path.join(os.path.realpath(os.path.dirname(path)), "")
        if os.path.lexists(path) and (link.startswith(inside) or os.path.realpath(path).startswith(inside)):
            raise InputError(
                f"The input {path} is inside the output folder {folder}, where it could be overwritten. "
                "Choose another --project or --name."
            )


def _stems(sources: Sequence[Source]) -> dict[str, str]:
    paths = [each.path for each in sources]
    videos = {each.path for each in sources if each.kind != "image"}
    return dict(zip(paths, unique_stems(paths, videos), strict=True))


def _say_totals(run: PredictionRun) -> None:
    parts = [f"Images: {run.images:,}.", f"Detections: {run.detections:,}."]
    parts += [f"Unreadable files: {len(run.unreadable):,}."] if run.unreadable else []
    say(" ".join([*parts, f"Results are in {run.folder}"] if run.folder else parts))
