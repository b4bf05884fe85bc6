"""Input past a limit is refused by the command, in a process that has little memory and processor time."""

import json
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
import yaml

from gridsight.data.demo import write_shapes
from tests.training.tiny import TINY

# The caps count from after the imports, whose cost depends on the build of torch.
CAPPED = """
import contextlib, io, json, resource, sys, time, psutil
import gridsight.training, gridsight.model.cpu.convolution
from gridsight.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60,) * 2)
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as message:
        code = main(["train", "--device", "cpu", "--workers", "1", *words])
    print(json.dumps([code, message.getvalue()]))
"""


def png_claiming(width, height):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"")) + chunk(b"IEND", b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_refusals_need_little_memory_or_time(tmp_path):
    def file(name, content, size=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            stream.write(content if isinstance(content, bytes) else content.encode())
            stream.truncate(size)
        return str(path)

    def data_with(folder, name, content, size=None):
        source = write_shapes(tmp_path / folder, {"train": 2, "val": 1}, 32)
        if name:
            file(f"{folder}/{name}", content, size)
        return ["--data", str(source)]

    def voc_with(folder, xml):
        file(f"{folder}/JPEGImages/a.jpg", (tmp_path / "good/images/val/0000.jpg").read_bytes())
        file(f"{folder}/Annotations/a.xml", xml)
        return ["--data", str(tmp_path / folder)]

    good = data_with("good", None, None)
    aliases = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    entities = "".join(f'<!ENTITY e{n} "&e{n - 1};&e{n - 1};">' for n in range(1, 60))
    with zipfile.ZipFile(tmp_path / "bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bomb/data.pkl", bytes(80 * 2**20))
    cases = {
        "pixels": data_with("pixels", "images/train/huge.png", png_claiming(60_000, 60_000)),
        "50,000": data_with("labels", "labels/train/0000.txt", "0 .5 .5 .1 .1\n" * 50_001),
        "16 MB": data_with("size", "labels/train/0000.txt", "", size=2**32),
        "250,000": ["--data", file("aliases.yaml", aliases)],
        "deep.yaml": [*good, "--hyp", file("deep.yaml", "[" * 100_000)],
        "entit": voc_with(
            "entities", f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e59;</annotation>'
        ),
        "a.xml": voc_with("deep", "<annotation>" + "<a>" * 500_000),
        "nesting": ["--data", file("deep.json", "[" * 1_000_000)],
        "1,000,000,000": [
            *good,
            "--cfg",
            file("wide.yaml", yaml.safe_dump(TINY | {"width_multiple": 100, "nc": 100_000, "anchors": 64})),
        ],
        "64 MB": [
            *good,
            "--weights",
            file("header.safetensors", (2**32).to_bytes(8, "little") + b"{", size=2**33),
        ],
        "bomb.pt": [*good, "--weights", str(tmp_path / "bomb.pt")],
    }
    command = [sys.executable, "-c", CAPPED, json.dumps(list(cases.values()))]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    for words, line in zip(cases, finished.stdout.splitlines(), strict=True):
        code, message = json.loads(line)
        assert code == 2 and words in message, message
