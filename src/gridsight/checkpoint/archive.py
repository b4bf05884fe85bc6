"""The zip file that `torch.save` writes: one pickle, and a member for each tensor's bytes."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gridsight.checkpoint.pickles import Record, read_pickle
from gridsight.documents import MEGABYTE, FileError
from gridsight.errors import InputError

MAX_PICKLE_BYTES = 64 * MEGABYTE
MAX_EXPANSION = 8  # bytes unpacked for each byte of the file; torch.save itself does not compress

_DTYPES = {
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
}


class Archive:
    """`content` is what was saved, with a `Record` for each object. `tensor` reads one that is a tensor."""

    def __init__(self, members: zipfile.ZipFile, path: Path) -> None:
        self._members = members
        self._allowance = MAX_EXPANSION * path.stat().st_size + MEGABYTE
        self._storages: dict[str, bytearray] = {}
        names = set(members.namelist())
        self._folder = members.namelist()[0].partition("/")[0] if names else ""
        if names & {f"{self._folder}/constants.pkl", f"{self._folder}/archive_format"}:
            raise FileError(path, "is a TorchScript or torch.export program. Give the checkpoint behind it.")
        if f"{self._folder}/data.pkl" not in names:
            raise FileError(path, "is a zip file, but not one that PyTorch saved. Unpack it first.")
        if f"{self._folder}/byteorder" in names and self._read("byteorder", 16) != b"little":
            raise FileError(path, "was saved on a big-endian machine. Save it again on another.")
        self.content = read_pickle(self._read("data.pkl", MAX_PICKLE_BYTES))

    def tensor(self, record: Any) -> Tensor:
        """A tensor with memory of its own. Raises ValueError unless the file really holds its values."""
        match record:
            case Record("torch._utils._rebuild_parameter", (inner, *_)):
                record = inner
        match record:
            case Record(
                "torch._utils._rebuild_tensor_v2",
                (
                    Record("persistent", (_, Record(kind), str(key), *_)),
                    offset,
                    tuple(shape),
                    tuple(steps),
                    *_,
                ),
            ) if kind in _DTYPES and len(shape) == len(steps) <= 8:
                dtype = _DTYPES[kind]
            case _:
                raise ValueError("a weight is not a plain tensor")
        if not all(type(number) is int and 0 <= number < 2**40 for number in (offset, *shape, *steps)):
            raise ValueError("a tensor has an impossible shape")
        if key not in self._storages:
            self._storages[key] = bytearray(self._read(f"data/{key}", self._allowance))
        stored = len(self._storages[key]) // dtype.itemsize
        last = offset + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
        if 0 in shape or last >= stored:
            raise ValueError("a tensor claims more values than are stored")
        self._spend(math.prod(shape) * dtype.itemsize)
        values = torch.frombuffer(self._storages[key], dtype=dtype, count=stored)
        return values.as_strided(shape, steps, offset).clone(memory_format=torch.contiguous_format)

    def _read(self, name: str, limit: int) -> bytes:
        try:
            member = self._members.getinfo(f"{self._folder}/{name}")
        except KeyError:
            raise ValueError(f"{name:.40} is missing") from None
        if member.file_size > limit or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name:.40} is past the limit of {limit:,} bytes, or packed in an odd way")
        self._spend(member.file_size)
        with self._members.open(member) as stream:
            return stream.read(member.file_size)

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError(f"it unpacks to over {MAX_EXPANSION} times its size, which is the limit")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Damage that is found while the block runs becomes a FileError."""
    try:
        with zipfile.ZipFile(path) as members:
            yield Archive(members, path)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        OverflowError,
        RuntimeError,
        ValueError,
    ) as error:
        if isinstance(error, InputError):
            raise
        raise FileError(path, f"is damaged or cut short ({error}). Copy or download it again.") from None
