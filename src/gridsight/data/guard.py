"""Keeping our output out of the user's data set."""

import os
from pathlib import Path

from gridsight.data.dataset import Dataset
from gridsight.errors import InputError


def refuse_inside(dataset: Dataset, path: str | Path, flag: str) -> None:
    """Raise if `path`, which `flag` chose, lies among the data set's files.

    That means the smallest folder around all its images and labels. A data.yaml alone does not make a
    folder a data set: people keep one at the top of their project.
    """
    files = (file for split in dataset.splits.values() for file in (*split.images, *split.label_files))
    folders = {os.path.dirname(file) for file in files if file}
    if not folders:
        return
    around = Path(os.path.commonpath(folders))
    # Files spread over several drives or mounts have a common folder that is nobody's data set.
    guarded = [around] if around.is_relative_to(dataset.root) else [Path(folder) for folder in folders]
    target = Path(path).resolve()
    for folder in guarded:
        if target.is_relative_to(folder.resolve()):
            raise InputError(
                f"{path} is inside the data set {folder}, and gridsight never writes there. "
                f"Give {flag} a place outside it, such as {folder.parent / Path(path).name}."
            )
