import json

import pytest
import torch
from safetensors.torch import save_file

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
