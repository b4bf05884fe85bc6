"""Finding weights on disk, and fetching YOLOv5's official ones by name."""

import os
import re
import zipfile
from pathlib import Path

from gridsight.console import progress, say
from gridsight.documents import MEGABYTE, FileError
from gridsight.errors import GridsightError
from gridsight.files import cache_folder, replacing

RELEASE_URL = "https://github.com/ultralytics/yolov5/releases/download/v7.0"
MIRROR_VARIABLE = "GRIDSIGHT_WEIGHTS_URL"
OFFICIAL_NAME = re.compile(r"yolov5[nsmlx]6?\.pt")
MAX_DOWNLOAD_BYTES = 1024 * MEGABYTE
SILENCE_SECONDS = 30


def locate_weights(path: str | Path) -> Path:
    """The file at `path` or, for a bare official name that is not on disk, its copy in the user's cache."""
    file = Path(os.path.expanduser(path))
    if os.path.isfile(file):
        return file
    if os.path.exists(file):
        raise FileError(file, "is not a file. Name the weights themselves, such as weights/best.safetensors.")
    if not OFFICIAL_NAME.fullmatch(str(path)):
        raise FileError(path, "no such file. Give a checkpoint, or an official name such as yolov5s.pt.")
    cached = cache_folder("weights") / file.name
    if not cached.is_file():
        _download(f"{(os.environ.get(MIRROR_VARIABLE) or RELEASE_URL).rstrip('/')}/{file.name}", cached)
    return cached


def _download(url: str, target: Path) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    say(f"Downloading {url} to {target}")
    say("These weights are Ultralytics' work, under its (A)GPL-3.0 licence and not gridsight's MIT licence.")
    try:
        with replacing(target) as temporary:
            with urlopen(url, timeout=SILENCE_SECONDS) as response, temporary.open("wb") as file:
                length = response.headers.get("Content-Length", "")
                with progress("MB", -(-int(length) // MEGABYTE) if length.isdigit() else None) as advance:
                    while chunk := response.read(MEGABYTE):
                        file.write(chunk)
                        advance()
                        if file.tell() > MAX_DOWNLOAD_BYTES:
                            raise OSError("it is larger than any official checkpoint")
            # A zip's index comes last, so this catches a cut transfer as well as a proxy's login page.
            with zipfile.ZipFile(temporary) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile
    except (OSError, HTTPException, ValueError, zipfile.BadZipFile) as error:
        cause = "it arrived incomplete or damaged" if isinstance(error, zipfile.BadZipFile) else error
        raise GridsightError(
            f"Could not download {url}: {cause}. Try again, or fetch it yourself and give its path."
        ) from None
