"""Finding a run to go on with, and checking that its data is what it was."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gridsight.checkpoint import Checkpoint, read_native
from gridsight.data.dataset import Dataset
from gridsight.data.reading import fingerprints
from gridsight.errors import InputError
from gridsight.training.progress import Progress
from gridsight.training.recipe import Recipe
from gridsight.training.run_folder import LAST, LAUNCH
from gridsight.training.settings import Settings

EXAMPLES = 3


@dataclass(frozen=True)
class Resumed:
    folder: Path
    checkpoint: Checkpoint
    recipe: Recipe
    progress: Progress
    allow_changed_data: bool


def find_checkpoint(request: bool | str | Path, options: Mapping[str, Any]) -> Path:
    """Read `--resume`: a checkpoint, a run's folder, or True for the project's latest run."""
    if request is True:
        project = Path(options.get("project", Settings.project))
        found = [path for path in project.glob(f"**/{LAST}") if _is_named(path.parents[1], project, options)]
        if not found:
            raise InputError(f"There is no run to resume in {project}. Give --resume a run's {LAST}.")
        return max(found, key=lambda path: path.stat().st_mtime_ns)
    path = Path(str(request)).expanduser()
    path = path / LAST if path.is_dir() else path
    if not path.is_file() or path.suffix != ".safetensors":
        raise InputError(
            f"--resume {request}: give a gridsight run's {LAST}. To start from weights, use --weights."
        )
    return path


def _is_named(folder: Path, project: Path, options: Mapping[str, Any]) -> bool:
    """Whether the run is `--name`, perhaps with the number that made its folder unique."""
    name, wanted = folder.relative_to(project).as_posix(), options.get("name")
    return wanted is None or (name.startswith(wanted) and not name.removeprefix(wanted).strip("0123456789"))


def find_restarted(launch: str | None, project: str) -> Path | None:
    """The checkpoint that this launch of torchrun left before its workers were restarted, if any."""
    if launch is None or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        return None
    ours = (
        marker.parent / LAST for marker in Path(project).glob(f"**/{LAUNCH}") if marker.read_text() == launch
    )
    return next((path for path in ours if path.exists()), None)


def read_resumable(path: Path) -> tuple[Checkpoint, Settings, Recipe, Progress]:
    checkpoint = read_native(path, training=True)
    stored = checkpoint.training or {}
    if "progress" not in stored:
        raise InputError(
            f"{path} holds weights alone. Resume from the run's {LAST}, or pass it as --weights."
        )
    try:
        return (
            checkpoint,
            Settings(**stored["settings"]),
            Recipe(**stored["recipe"]),
            Progress(**stored["progress"]),
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Pass it as --weights to start a new run.") from None


def describe_data(dataset: Dataset) -> dict[str, Tensor]:
    """Each split's file names and hashes, as tensors for the checkpoint."""
    record = {}
    for task, split in dataset.splits.items():
        names = "\0".join(
            path.removeprefix(f"{dataset.root}{os.sep}").replace(os.sep, "/") for path in split.images
        )
        record[f"data/{task}/names"] = torch.from_numpy(np.frombuffer(os.fsencode(names), np.uint8).copy())
        record[f"data/{task}/hashes"] = torch.from_numpy(fingerprints(split).view(np.int64))
    return record


def data_changed(
    resumed: Resumed, dataset: Dataset, record: dict[str, Tensor], say: Callable[[str], None]
) -> bool:
    """Whether the data differs from what the run had. Unless the user allowed that, it is an error."""
    if dataset.names != resumed.checkpoint.names:
        raise InputError(
            f"This run's classes were {resumed.checkpoint.names}, and are now {dataset.names}. "
            "Put them back, or start a new run with --weights set to this run's checkpoint."
        )
    changes = _differences(resumed.checkpoint.training_tensors, record)
    report = "\n".join(["The data changed since this run was saved:", *changes])
    if changes and not resumed.allow_changed_data:
        raise InputError(f"{report}\nPut it back, or add --allow-changed-data to go on with it as it is now.")
    if changes:
        say(report)
    return bool(changes)


def _differences(before: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> list[str]:
    """A line for each kind of difference between two results of `describe_data`."""
    lines = []
    for task in ("train", "val"):
        if torch.equal(before[f"data/{task}/hashes"], now[f"data/{task}/hashes"]):
            continue  # the same content in the same order, whatever the files are called now
        old, new = _by_name(before, task), _by_name(now, task)
        common = sorted(old.keys() & new.keys())
        kinds = {
            "added": sorted(new.keys() - old.keys()),
            "removed": sorted(old.keys() - new.keys()),
            "with other pixels": [name for name in common if old[name][0] != new[name][0]],
            "with other labels": [name for name in common if old[name][1] != new[name][1]],
        }
        for kind, names in kinds.items():
            if names:
                more = ", ..." if len(names) > EXAMPLES else ""
                lines.append(f"  {task} images {kind}: {len(names):,} ({', '.join(names[:EXAMPLES])}{more})")
    return lines


def _by_name(record: Mapping[str, Tensor], task: str) -> dict[str, list[int]]:
    names = os.fsdecode(record[f"data/{task}/names"].numpy().tobytes()).split("\0")
    return dict(zip(names, record[f"data/{task}/hashes"].tolist(), strict=False))
