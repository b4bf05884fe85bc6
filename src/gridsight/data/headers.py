"""An image file's size, orientation and soundness, found without decoding it where the format allows."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from gridsight.documents import MEGABYTE, FileError, open_file, read_bytes

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 2000 * MEGABYTE
IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "avif bmp gif jfif jpe jpeg jpg mpo pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
)
END_OF_JPEG = b"\xff\xd9"
ORIENTATION_TAG = 0x0112

# JPEG's markers
_START_OF_JPEG = b"\xff\xd8"
_TABLES = frozenset([0xC4, 0xDB, 0xDD])  # Huffman, quantisation, restart interval
_FRAMES = frozenset([0xC0, 0xC1, 0xC2])  # baseline, extended, progressive
_METADATA = frozenset([*range(0xE0, 0xF0), 0xFE])
_EXIF, _SCAN = 0xE1, 0xDA
_MAX_TABLE_BYTES = 8192

# Named, since Pillow would otherwise try every format it knows, and for some it starts other programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_CUT_SHORT = "is cut short. Copy or download it again."


class Jpeg(NamedTuple):
    width: int  # as stored, before rotation
    height: int
    orientation: int
    pixels_start: int  # offset of the compressed data


def image_size(path: str) -> tuple[int, int]:
    """Upright width and height. FileError if the image is unreadable, cut short or past a limit."""
    descriptor, size = open_file(path, MAX_IMAGE_BYTES)
    try:
        head = os.read(descriptor, 4096)
        jpeg = parse_jpeg(head)
        if not jpeg and head.startswith(_START_OF_JPEG):  # cameras put thumbnails and profiles first
            head += os.read(descriptor, 2**17)
            jpeg = parse_jpeg(head)
        if jpeg and len(head) < size:
            os.lseek(descriptor, -2, os.SEEK_END)
            head = os.read(descriptor, 2)
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}). Check the disk.") from None
    finally:
        os.close(descriptor)
    if not (jpeg and head.endswith(END_OF_JPEG)):
        data, jpeg = read_whole(path)
        if not jpeg:
            return _size_from_pillow(data, path)
    check_pixels(jpeg.width, jpeg.height, path)
    return (jpeg.height, jpeg.width) if jpeg.orientation > 4 else (jpeg.width, jpeg.height)


def read_whole(path: str | Path) -> tuple[bytes, Jpeg | None]:
    """An image file's bytes and, if it is an ordinary JPEG, its header. Such a JPEG is known to be whole."""
    data = read_bytes(path, MAX_IMAGE_BYTES)
    jpeg = parse_jpeg(data)
    if jpeg:
        check_pixels(jpeg.width, jpeg.height, path)
        # Compressed data cannot hold the end marker, so anything after one is harmless.
        if data.rfind(END_OF_JPEG, jpeg.pixels_start) < 0:
            data = _with_end_marker(data, path)
    return data, jpeg


def _with_end_marker(data: bytes, path: str | Path) -> bytes:
    """Some cameras leave the marker off. No pixel is missing if more data would change none."""
    data = data.rstrip(b"\0")  # an unfinished download may be zeros up to its full size
    pictures = []
    for ending in (END_OF_JPEG, bytes(range(1, 255)) + END_OF_JPEG):
        with opened(data + ending, path) as image:
            pictures.append(image.tobytes())
            progressive = image.info.get("progressive")
    if progressive or pictures[0] != pictures[1]:
        raise FileError(path, _CUT_SHORT)
    return data + END_OF_JPEG


def parse_jpeg(data: bytes) -> Jpeg | None:
    """The header of a sound 8-bit grey or colour JPEG. None for anything else, or if `data` ends too soon.

    Pillow's parser reads all the metadata too, which would be most of the time spent on a data set.
    """
    if not data.startswith(_START_OF_JPEG):
        return None
    width = height = orientation = 0
    miniature = _START_OF_JPEG  # the same tables, for a picture of one pixel
    position = 2
    try:
        while data[position] == 0xFF:
            start, marker = position, data[position + 1]
            position += 2 + (data[start + 2] << 8 | data[start + 3])
            if marker in _TABLES:
                miniature += data[start:position]
            elif marker in _FRAMES:
                height, width, channels = struct.unpack_from(">HHB", data, start + 5)
                miniature += data[start : start + 5] + b"\0\1\0\1" + data[start + 9 : position]
            elif marker == _EXIF and not orientation and data.startswith(b"Exif\0\0", start + 4):
                orientation = exif_orientation(data[start + 4 : position])
            elif marker == _SCAN:
                if width and height and channels != 4 and _decodes(miniature + data[start:position]):
                    return Jpeg(width, height, orientation or 1, position)
                break
            elif marker not in _METADATA:
                break
            if len(miniature) > _MAX_TABLE_BYTES:
                break
    except (IndexError, struct.error):
        pass
    return None


@lru_cache(maxsize=256)
def _decodes(miniature: bytes) -> bool:
    """Whether the decoder accepts a header's tables. Most images of a data set have the same ones."""
    try:
        Image.frombytes("RGB", (1, 1), miniature + END_OF_JPEG, "jpeg", "RGB", "")
    except (ValueError, OSError):
        return False
    return True


def exif_orientation(exif: bytes) -> int:
    """The orientation, 1 to 8, in an EXIF block. As in viewers, a damaged block means upright."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def pending_orientation(image: Image.Image) -> int:
    """The orientation that is still to be applied to Pillow's pixels. It turns a TIFF by itself."""
    exif = image.info.get("exif")
    return exif_orientation(exif) if isinstance(exif, bytes) and image.format != "TIFF" else 1


def check_pixels(width: int, height: int, path: str | Path) -> None:
    if width * height > MAX_PIXELS:
        reason = (
            f"is {width}x{height}, past the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it into tiles."
        )
        raise FileError(path, reason)


@contextmanager
def opened(data: bytes, path: str | Path) -> Iterator[Image.Image]:
    """The image in `data`, not yet decoded. Whatever Pillow raises in the block becomes a FileError."""
    try:
        with Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as image:
            check_pixels(*image.size, path)
            yield image
    except FileError:
        raise
    except Image.DecompressionBombError:
        reason = "is past the limit on pixels for its format. Shrink it or cut it into tiles."
        raise FileError(path, reason) from None
    except Exception as error:  # damaged files bring out every kind of exception in the decoders
        known = not isinstance(error, Image.UnidentifiedImageError | KeyError)
        cause = f"is damaged or cut short ({error})" if known else "is not a readable image"
        raise FileError(
            path, f"{cause if data else 'is empty'}. Replace it with a sound JPEG or PNG."
        ) from None


def _size_from_pillow(data: bytes, path: str) -> tuple[int, int]:
    with opened(data, path) as image:
        (width, height), orientation = image.size, pending_orientation(image)
        if image.format == "PNG":
            image.verify()  # every chunk's checksum
        elif image.format == "TIFF":
            tags = image.tag_v2  # type: ignore[attr-defined]
            starts, lengths = tags.get(273) or tags[324], tags.get(279) or tags.get(325, ())
            if any(start + length > len(data) for start, length in zip(starts, lengths, strict=False)):
                raise FileError(path, _CUT_SHORT)
        elif image.format != "WEBP":  # opening a WebP has already checked its length
            image.load()
    return (height, width) if orientation > 4 else (width, height)
