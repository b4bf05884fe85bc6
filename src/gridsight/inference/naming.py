"""Names for the files that are written for each input."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from gridsight.inference.class_names import file_key


def unique_stems(paths: Sequence[str], videos: Collection[str] = ()) -> list[str]:
    """Each file's stem or, where an earlier input has that, `stem~2`, `stem~3` and so on.

    The paths in `videos` also own `stem_1`, `stem_2` and so on, for their frames.
    """
    stems = [Path(path).stem for path in paths]
    keys = [file_key(stem) for stem in stems]
    with_frames = {key for key, path in zip(keys, paths, strict=True) if path in videos}
    natural, uses, unique = set(keys), Counter[str](), []
    for stem, key in zip(stems, keys, strict=True):
        uses[key] += 1
        frame = re.fullmatch(r"(.*?)(~\d+)?_\d+", key, re.DOTALL)
        if uses[key] > 1 or (frame and {frame[1], key.rpartition("_")[0]} & with_frames):
            uses[key] = max(uses[key], 2)
            while f"{key}~{uses[key]}" in natural:
                uses[key] += 1
            stem = f"{stem}~{uses[key]}"
        unique.append(stem)
    return unique
