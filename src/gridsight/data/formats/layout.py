"""Finding a data set's splits, images and label files on disk."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from gridsight.data.formats.raw import RawSplit, stem
from gridsight.data.headers import IMAGE_SUFFIXES
from gridsight.documents import MEGABYTE, FileError, decode_lines, read_bytes

MAX_LIST_BYTES = 1024 * MEGABYTE
IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img", "image")
LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "annots", "xml", "xmls")

_TASK_WORDS = {"train": "train(ing)?", "val": "val(id|idation|idate)?|eval", "test": "test(ing)?"}
_CLUTTER = (".", "__MACOSX", "@eaDir")
_NOT_LABELS = re.compile(r"(classes|labels|readme|licen[cs]e|notes|requirements|trainval)\b", re.IGNORECASE)


def task_named(name: str) -> str | None:
    """The split that a name such as `Valid`, `train2017` or `test_images` stands for."""
    for task, words in _TASK_WORDS.items():
        if re.fullmatch(rf"({words})[ _-]?(\d{{4}}|set|data|images|imgs)?", name, re.IGNORECASE):
            return task
    return None


def is_part(name: str) -> bool:
    """Whether a folder of this name is a part of a data set, rather than the whole."""
    return bool(task_named(name)) or name.lower() in IMAGE_FOLDERS + LABEL_FOLDERS


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def contents(folder: str) -> tuple[list[str], list[str]]:
    """Names of the files and of the folders in `folder`, less hidden ones; nothing if there is no folder."""
    files: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(_CLUTTER):
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (folders if is_folder else files).append(entry.name)
    except OSError as error:
        if os.path.isdir(folder):
            raise FileError(folder, f"cannot be listed ({error.strerror}). Check its permissions.") from None
    except ValueError:  # a name that no file can have
        pass
    return files, sorted(folders)


def child(folder: str, *names: str) -> str | None:
    """The file or folder in `folder` that has the first of these lower-case names, in any case."""
    present = {name.lower(): name for name in sorted(chain(*contents(folder)))}
    return next((os.path.join(folder, present[name]) for name in names if name in present), None)


def images_under(folder: str, skipped: Iterable[str] = ()) -> Iterator[str]:
    """Every image at any depth, except in the `skipped` folders. Links are followed, to each folder once."""
    seen = set(map(os.path.realpath, skipped))
    waiting = [folder]
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            files, folders = contents(folder)
            prefix = os.path.join(folder, "")
            yield from [prefix + name for name in files if suffix(name) in IMAGE_SUFFIXES]
            waiting += [prefix + name for name in reversed(folders)]


def image_folder(folder: str) -> str:
    """The `images` folder in `folder` if it has one, which keeps masks and previews beside it out."""
    found = child(folder, *IMAGE_FOLDERS)
    return found if found and os.path.isdir(found) else folder


def split_sources(folder: str) -> dict[str, list[str]]:
    """Each split's image folders or list files: `images/train`, `train/images`, `train` or `train.txt`."""
    for parent in (image_folder(folder), folder):
        found: dict[str, list[str]] = {}
        for name in contents(parent)[1]:
            if task := task_named(name):
                source = image_folder(os.path.join(parent, name))
                # A project's `training` or `test` folder may hold code, and be no split at all.
                if parent != folder or os.path.dirname(source) != folder or any(images_under(source)):
                    found.setdefault(task, []).append(source)
        if found:
            return found
    files = contents(folder)[0]
    pictures = {name.rpartition(".")[0] for name in files if suffix(name) in IMAGE_SUFFIXES}
    for name in sorted(files):
        if suffix(name) == ".txt" and name[:-4] not in pictures and (task := task_named(name[:-4])):
            found.setdefault(task, []).append(os.path.join(folder, name))
    return found


def typed_path(text: str) -> str:
    """A path as it was typed, perhaps on Windows, in this system's form."""
    path = text.strip().replace("\\", "/")
    return (os.path.expanduser(path) if path.startswith("~/") else path).replace("/", os.sep)


def tails(path: str) -> Iterator[str]:
    """`path` without its first folder, its first two, and so on; a split's name is never cut off."""
    parts = path.strip(os.sep).split(os.sep)[-32:]
    for start in range(len(parts) + 1):
        yield os.sep.join(parts[start:])
        if task_named("".join(parts[start : start + 1])) and start >= len(parts) - 2:
            return


def listed_images(list_file: str, base: str, split: RawSplit) -> list[str]:
    """The images that a list file names, also if the list was written for another folder or computer."""
    homes = list(dict.fromkeys([os.path.dirname(list_file), base]))
    folders: dict[str, str] = {}  # as typed, and as found
    claimed: set[str] = set()
    images = []
    for number, line in enumerate(decode_lines(read_bytes(list_file, MAX_LIST_BYTES), list_file), 1):
        if not line or line.startswith("#"):
            continue
        path = typed_path(line.strip('"'))
        typed, name = os.path.split(path)
        if typed not in folders:
            literal = [os.path.join(home, typed) for home in (*homes, os.curdir)]
            moved = (os.path.join(home, tail) for tail in tails(typed) for home in homes)
            # Two typed folders are never taken for one: their files may share names.
            places = [
                *map(os.path.abspath, literal),
                *(p for p in map(os.path.abspath, moved) if p not in claimed),
            ]
            if place := next((p for p in places if os.path.isfile(os.path.join(p, name))), None):
                folders[typed] = place
                claimed.add(place)
        image = os.path.join(folders[typed], name) if typed in folders else ""
        if image and os.path.isfile(image):
            images.append(image)
        else:
            message = f"names {line[:200]!r}, which is not there. Restore the image, or remove the line."
            split.note("missing_image", message, list_file, number)
    return images


def gather_images(task: str, sources: Sequence[str], base: str) -> RawSplit:
    """A split that holds the images in these folders and list files, and no labels yet."""
    split = RawSplit(task)
    images: list[str] = []
    for source in sources:
        before = len(images)
        try:
            if os.path.isdir(source):
                images += images_under(source)
            elif suffix(source) in IMAGE_SUFFIXES and os.path.isfile(source):
                images.append(source)
            elif suffix(source) == ".json":
                raise FileError(source, "is no list of images. Pass a COCO file, or its folder, as --data.")
            elif os.path.exists(source):
                images += listed_images(source, base, split)
            else:
                raise FileError(
                    source, f"does not exist. Correct the path of `{task}`, or remove that entry."
                )
            if len(images) == before:
                raise FileError(
                    source, "holds no images. Check the path, and that they are JPEG or PNG files."
                )
        except FileError as error:
            split.note("missing_split", error.reason, error.file, error.line)
    set_images(split, images)
    return split


def set_images(split: RawSplit, images: Iterable[str]) -> None:
    for image in sorted(images):
        if split.images and split.images[-1] == image:
            split.note("repeated_image", "is listed more than once, and counts once.", image)
        else:
            split.images.append(image)


def name_key(name: str) -> str:
    """The same for file names that Windows or macOS take for one."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).lower()


class _Listing(NamedTuple):
    prefix: str  # the folder, with a separator at its end
    exact: dict[str, str]  # file names by stem
    loose: dict[str, str]  # the same by `name_key`


@dataclass
class LabelFinder:
    """Pairs each image with the label file of the same stem, in one of its `label_folders`."""

    extension: str
    _listings: dict[str, list[_Listing]] = field(default_factory=dict)

    def find(self, image: str) -> str:
        folder, _, name = image.rpartition(os.sep)
        bare = name.rpartition(".")[0]
        for prefix, exact, loose in self._listing(folder):
            # Some tools write `photo.jpg.txt`.
            if found := exact.get(bare) or exact.get(name) or loose.get(name_key(bare)):
                return prefix + found
        return ""

    def _listing(self, folder: str) -> list[_Listing]:
        if folder not in self._listings:
            listings = self._listings[folder] = []
            for place in label_folders(folder):
                names = sorted(name for name in contents(place)[0] if suffix(name) == self.extension)
                if exact := {name[: -len(self.extension)]: name for name in names}:
                    loose = {name_key(bare): name for bare, name in exact.items()}
                    listings.append(_Listing(os.path.join(place, ""), exact, loose))
        return self._listings[folder]

    def attach(self, split: RawSplit) -> None:
        split.label_files = list(map(self.find, split.images))
        claims = Counter(filter(None, split.label_files))
        contested = [(index, path) for index, path in enumerate(split.label_files) if claims.get(path, 0) > 1]
        for index, path in contested:
            if stem(path) != stem(split.images[index]):  # `A.jpg` does not get the labels of `a.jpg`
                split.label_files[index] = ""
                claims[path] -= 1
        for index, path in contested:
            if split.label_files[index] and claims[path] > 1:
                message = "has the same stem as another image, so both get one file's labels."
                split.note("shared_labels", message, split.images[index])
        for image in split.images[:1]:
            name = stem(image) + self.extension
            split.searched = f"in files such as {name!r}, beside the images or in a matching `labels` folder"

    def unclaimed(self, split: RawSplit) -> list[str]:
        """Label files that lie among this split's, and belong to none of its images."""
        folders = {image.rpartition(os.sep)[0] for image in split.images}
        listings = {listing.prefix: listing for folder in folders for listing in self._listing(folder)}
        present = {prefix + name for prefix, exact, _ in listings.values() for name in exact.values()}
        spare = present.difference(split.label_files)
        return sorted(path for path in spare if not (_NOT_LABELS.match(stem(path)) or task_named(stem(path))))


def label_folders(folder: str) -> list[str]:
    """Where the labels of the images in `folder` may lie, the likeliest place first."""
    parts = folder.split(os.sep)
    places = []
    for index in reversed(range(1, len(parts))):
        if parts[index].lower() in IMAGE_FOLDERS:
            places += _label_children(os.sep.join(parts[:index]) + os.sep, parts[index + 1 :])
            break
    places += [folder, *_label_children(folder, [])]
    if task_named(parts[-1]):  # `train` beside `labels/train`
        places += _label_children(os.path.dirname(folder), parts[-1:])
    return list(dict.fromkeys(places))


def _label_children(parent: str, below: list[str]) -> list[str]:
    # Asking for each spelling is cheaper than listing a parent that may hold a million files.
    spellings = [spell(name) for name in LABEL_FOLDERS for spell in (str, str.title, str.upper)]
    found: dict[str, str] = {}
    for path in (os.path.join(parent, name, *below) for name in spellings):
        if os.path.isdir(path):
            found.setdefault(path.lower(), path)
    return list(found.values())


def note_unclaimed(split: RawSplit, label_files: Iterable[str]) -> None:
    for path in label_files:
        split.note("no_image", "has no image of the same name, so its labels are not used.", path)


def note_unlisted(splits: dict[str, RawSplit], images: Iterable[str]) -> None:
    first = splits.get("train") or next(iter(splits.values()))
    for image in sorted(images):
        first.note("unlisted", "has labels but is in no split, so it is not used.", image)
