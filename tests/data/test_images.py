import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, features

from gridsight.data import headers
from gridsight.data.headers import image_size
from gridsight.data.images import read_image, scaled_size, upright_rgb
from gridsight.errors import InputError
from tests.data.sample_sets import encoded, exif, pixels

PICTURE = pixels(96, 64)
JPEG = encoded(PICTURE)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "bïld.1.JPG"  # the content decides the format, never the name
        path.write_bytes(content)
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        JPEG,
        encoded(PICTURE, progressive=True),
        encoded(PICTURE, optimize=True, subsampling=0, restart_marker_rows=1),
        encoded(PICTURE[..., 0].copy()),
        encoded(PICTURE, icc_profile=bytes(20_000)),
        encoded(PICTURE, icc_profile=bytes(300_000)),
        JPEG + b"a motion photo's video",
    ],
    ids=["plain", "progressive", "optimised", "grey", "profile", "large profile", "bytes after the end"],
)
def test_jpegs_are_measured_undecoded_and_read_as_opencv_does(saved, monkeypatch, content):
    monkeypatch.delattr(headers, "opened")
    path = saved(content)
    assert image_size(path) == (96, 64)
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(saved, kind, orientation):
    path = saved(encoded(PICTURE, kind, exif=exif(orientation)))
    stored = Image.fromarray(read_image(saved(encoded(PICTURE, kind))))
    stored.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(stored)
    saved(encoded(PICTURE, kind, exif=exif(orientation)))
    assert image_size(path) == expected.size == ((96, 64) if orientation < 5 else (64, 96))
    np.testing.assert_array_equal(read_image(path), expected)
    with Image.open(path) as image:
        np.testing.assert_array_equal(upright_rgb(image), expected)


@pytest.mark.parametrize("block", [exif(0), exif(9), b"Exif\0\0II*\0\xff\xff\xff\xff"])
def test_nonsense_exif_means_upright(saved, block):
    path = saved(encoded(PICTURE, exif=block))
    assert image_size(path) == (96, 64) and read_image(path).shape == (64, 96, 3)


ORANGE = Image.new("RGB", (12, 8), (255, 102, 0))
DEEP = np.full((8, 12, 3), (0, 102 * 257, 65535), np.uint16)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(ORANGE.convert("CMYK")), (255, 102, 0)),
        (encoded(ORANGE.convert("CMYK"), "TIFF"), (255, 102, 0)),
        (encoded(ORANGE.convert("RGBA"), "PNG"), (255, 102, 0)),
        (encoded(ORANGE.convert("P"), "PNG", transparency=bytes(5)), (255, 102, 0)),
        (encoded(ORANGE, "GIF"), (255, 102, 0)),
        (encoded(ORANGE, "BMP"), (255, 102, 0)),
        (encoded(ORANGE, "PPM"), (255, 102, 0)),
        (cv2.imencode(".png", DEEP)[1].tobytes(), (255, 102, 0)),
        (cv2.imencode(".tiff", DEEP)[1].tobytes(), (255, 102, 0)),
        (encoded(DEEP[..., 1].copy(), "PNG"), (102, 102, 102)),
        (encoded(DEEP[..., 1].astype(">u2"), "TIFF"), (102, 102, 102)),
        (encoded(np.full((8, 12), 0.4, np.float32), "TIFF"), (102, 102, 102)),
        (encoded(Image.new("LA", (12, 8), (102, 9)), "PNG"), (102, 102, 102)),
        (encoded(Image.new("1", (12, 8), 1), "PNG"), (255, 255, 255)),
    ],
    ids=lambda value: str(value[:4]),
)
def test_every_mode_becomes_rgb(saved, content, colour):
    path = saved(content)
    image = read_image(path)
    assert image_size(path) == (12, 8)
    assert (image.dtype, image.shape, image.flags.writeable) == (np.uint8, (8, 12, 3), True)
    np.testing.assert_allclose(image.reshape(-1, 3), [colour] * 96, atol=2)


def test_scaling(saved):
    assert scaled_size(640, 480, 320) == (320, 240)
    assert scaled_size(427, 640, 320) == (214, 320)
    assert scaled_size(10_000, 1, 64) == (64, 1)
    path = saved(JPEG)
    np.testing.assert_array_equal(read_image(path, 48), cv2.resize(read_image(path), (48, 32)))
    assert read_image(path, 192, cv2.INTER_NEAREST).shape == (128, 192, 3)


def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(saved):
    expected = read_image(saved(JPEG))
    assert image_size(saved(JPEG[:-2])) == (96, 64)
    np.testing.assert_array_equal(read_image(saved(JPEG[:-2])), expected)


def halved(content):
    return content[: len(content) // 2]


def changed(content, position):
    return content[:position] + bytes([content[position] ^ 0xFF]) + content[position + 1 :]


KINDS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", *["AVIF"] * bool(features.check("avif"))]
DAMAGED = {f"half a {kind}": halved(encoded(PICTURE, kind)) for kind in KINDS} | {
    "half progressive": halved(encoded(PICTURE, progressive=True)),
    "half CMYK": halved(encoded(Image.fromarray(PICTURE).convert("CMYK"))),
    "half, with a whole thumbnail": encoded(PICTURE, comment=JPEG)[:-1000],
    "unfinished download": halved(JPEG).ljust(len(JPEG), b"\0"),
    "Huffman table": changed(JPEG, JPEG.index(b"\xff\xc4") + 6),
    "PNG checksum": changed(encoded(PICTURE, "PNG"), 5000),
    "empty": b"",
    "web page": b"<html>404</html>",
    "PostScript": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n",
}


@pytest.mark.parametrize("name", DAMAGED)
@pytest.mark.parametrize("read", [image_size, read_image])
def test_damage_is_found_and_names_the_file(saved, read, name):
    with pytest.raises(InputError, match=r"bïld\.1\.JPG: is "):
        read(saved(DAMAGED[name]))


@pytest.mark.parametrize("read", [image_size, read_image])
def test_the_pixel_limit_holds_before_decoding(saved, read):
    frame = JPEG.index(b"\xff\xc0") + 5
    png = encoded(PICTURE, "PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    for content in (
        JPEG[:frame] + struct.pack(">HH", 60_000, 60_000) + JPEG[frame + 4 :],
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    ):
        with pytest.raises(InputError, match="past the limit"):
            read(saved(content))
