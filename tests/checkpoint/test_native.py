import json
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file

from gridsight import InputError
from gridsight.checkpoint import Checkpoint, read_checkpoint, read_native, write_checkpoint
from gridsight.model import Detector, ModelSpec
from tests.training.tiny import TINY

MODEL = Detector(ModelSpec.from_config(TINY | {"padding": "same"}, "tiny"), ["a", "β", "猫"])
HEADER = {"format": 1, "model": MODEL.spec.config, "names": MODEL.names, "image_size": 64}


def test_a_checkpoint_comes_back_whole(tmp_path):
    written = Checkpoint(
        MODEL.spec, MODEL.names, MODEL.state_dict(), 64, {"epoch": 2}, {"extra": torch.ones(2)}
    )
    write_checkpoint(written, tmp_path / "model.safetensors")
    read = read_native(tmp_path / "model.safetensors", training=True)
    assert (read.spec, read.names, read.image_size, read.training) == (
        MODEL.spec,
        MODEL.names,
        64,
        {"epoch": 2},
    )
    torch.testing.assert_close(
        (read.build(Detector).state_dict(), read.training_tensors),
        (written.weights, written.training_tensors),
    )
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_the_library_reads_tensors_of_any_type_shape_and_strides(tmp_path):
    extra = {
        "bytes": torch.arange(5, dtype=torch.uint8),
        "transposed": torch.arange(6.0).view(2, 3).T,
        "scalar": torch.tensor(7),
        "half": torch.ones(3).half(),
        "empty": torch.zeros(0, 3),
        "channels last": torch.arange(72.0).view(2, 4, 3, 3).to(memory_format=torch.channels_last),
    }
    write_checkpoint(Checkpoint(MODEL.spec, MODEL.names, extra), tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), extra, atol=0, rtol=0)


def test_writing_holds_no_copy_of_the_whole(tmp_path):
    weights = {str(number): torch.zeros(256, 256).T for number in range(40)}
    tracemalloc.start()
    write_checkpoint(Checkpoint(MODEL.spec, MODEL.names, weights), tmp_path / "model.safetensors")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "model.safetensors").stat().st_size / 10


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (HEADER | {"format": 2}, "format 2.*Upgrade"),
        (None, "not written by gridsight"),
        (HEADER | {"names": ["a"]}, "damaged"),
        (HEADER | {"model": MODEL.spec.config | {"width_multiple": 2}}, "do not fit"),
    ],
)
def test_a_header_that_cannot_be_followed_is_explained(tmp_path, header, words):
    save_file(MODEL.state_dict(), tmp_path / "model.safetensors", {"gridsight": json.dumps(header)})
    with pytest.raises(InputError, match=words):
        read_checkpoint(tmp_path / "model.safetensors").build(Detector)


def test_a_header_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "model.safetensors").write_bytes((2**30).to_bytes(8, "little") + b"{}")
    with pytest.raises(InputError, match="limit of 64 MB"):
        read_native(tmp_path / "model.safetensors")
