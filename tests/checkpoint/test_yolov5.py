import io
import os
import pathlib
import pickle
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import gridsight
from gridsight import InputError, padding
from gridsight.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from gridsight.checkpoint.pickles import read_pickle
from gridsight.model import load_spec
from tests.inference.tiny import CURRENT, NAMES, OLDER, save, tiny_config, tiny_model

IMAGES = torch.rand(1, 3, 32, 48, generator=torch.Generator().manual_seed(0))
ROUNDS = 200
FORK = types.ModuleType("some_fork")


def fork_module(kind, **attributes):
    """A module of a class that can be imported only while `torch_save` runs."""
    if not hasattr(FORK, kind):
        setattr(FORK, kind, type(kind, (nn.Module,), {"__module__": FORK.__name__}))
    module = getattr(FORK, kind)()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def as_theirs(module):
    if isinstance(module, padding.Conv2d):
        sizes = module.in_channels, module.out_channels, module.kernel_size, module.stride, module.padding
        plain = nn.Conv2d(*sizes, groups=module.groups, bias=module.bias is not None)
        plain.load_state_dict(module.state_dict())
        return plain
    if isinstance(module, padding.MaxPool2d):
        return nn.MaxPool2d(module.kernel_size, 1, module.kernel_size // 2)
    if isinstance(module, nn.Sequential):
        return nn.Sequential(*map(as_theirs, module))
    if isinstance(module, nn.ModuleList):
        return nn.ModuleList(map(as_theirs, module))
    if type(module).__module__.startswith("torch"):
        return pickle.loads(pickle.dumps(module))
    children = {name: as_theirs(child) for name, child in module.named_children()}
    plain = {name: value for name, value in vars(module).items() if name == "add"}
    return fork_module(type(module).__name__, d=1, **children, **plain)


def their_model(model, **yaml):
    """What YOLOv5 would have pickled for this network."""
    head = fork_module("Detect", m=as_theirs(model.head.m), stride=model.head.stride.clone())
    head.register_buffer("anchors", model.head.anchors.clone())
    layers = nn.Sequential(*map(as_theirs, model.model[:-1]), head)
    config = tiny_config(**yaml)
    for layer, row in zip(layers, config["backbone"] + config["head"], strict=True):
        layer.f = row[0]
    return fork_module("Model", model=layers, yaml=config, names=dict(enumerate(model.names)))


def torch_save(content, path, **options):
    sys.modules[FORK.__name__] = FORK
    try:
        torch.save(content, path, **options)
    finally:
        del sys.modules[FORK.__name__]
    return path


def repacked(path, change, compression=zipfile.ZIP_STORED):
    packed = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(packed, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return packed.getvalue()


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def test_official_weights_give_the_golden_rows(shared):
    model = gridsight.load(shared / "weights" / "yolov5n.pt")
    with torch.no_grad():
        rows = model(torch.from_numpy(np.random.RandomState(7).rand(1, 3, 64, 96)).float())
    np.testing.assert_allclose(rows, np.load(shared / "golden" / "yolov5n_output.npy"), atol=1e-4, rtol=1e-4)
    assert (model.names[0], len(model.names), model.image_size) == ("person", 80, None)


@pytest.mark.parametrize("backbone", [CURRENT, OLDER])
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_checkpoint_loads_without_its_code(path, backbone, protocol):
    model = tiny_model(backbone=backbone)
    theirs = their_model(model, backbone=backbone).to(memory_format=torch.channels_last)
    theirs.model[-1].register_buffer("anchor_grid", torch.ones(2, 1, 2, 1, 1, 2))  # as v5.0 has
    theirs.names = NAMES
    torch_save({"model": theirs}, path, pickle_protocol=protocol)
    loaded = gridsight.load(path)
    torch.testing.assert_close(loaded(IMAGES), model(IMAGES))
    assert loaded.names == NAMES


def test_an_unstripped_checkpoint_from_windows_gives_its_average_and_its_fitted_anchors(path, model):
    average, raw = their_model(model, anchors=2).half(), their_model(model).half()
    average.model[-1].anchors *= 2
    content = {
        "model": raw,
        "ema": average,
        "best_fitness": np.array([0.5]),
        "optimizer": torch.optim.SGD(raw.parameters()).state_dict(),
        "opt": {"imgsz": 96, "save_dir": pathlib.PosixPath("runs")},
    }
    torch_save(content, path)
    path.write_bytes(repacked(path, lambda _, data: data.replace(b"\nPosixPath", b"\nWindowsPath")))
    checkpoint = read_checkpoint(path)
    assert (checkpoint.image_size, checkpoint.spec.placeholder_anchors) == (96, False)
    assert {tensor.dtype for tensor in checkpoint.weights.values()} == {torch.float32, torch.int64}
    torch.testing.assert_close(checkpoint.weights["model.9.anchors"], model.head.anchors * 2)


def test_an_activation_that_a_fork_changed_in_code_is_used(path):
    model = tiny_model(activation="nn.LeakyReLU(0.1)")
    torch_save({"model": their_model(model)}, path)
    torch.testing.assert_close(gridsight.load(path)(IMAGES), model(IMAGES))


def setting(place, name, value):
    return lambda theirs: setattr(theirs.get_submodule(place), name, value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("model.1", "act", nn.ReLU()), "model.1.act is 'ReLU', not SiLU"),
        (setting("model.0", "act", fork_module("FReLU")), "FReLU.* is custom"),
        (setting("model.1.conv", "stride", (2, 1)), "stride"),
        (setting("model.1.conv", "dilation", (2, 2)), "dilation"),
        (setting("model.1.conv", "padding_mode", "reflect"), "padding_mode"),
        (setting("model.3.cv1.conv", "padding", (1, 1)), "padding"),
        (setting("model.1.bn", "eps", 1e-5), "eps"),
        (setting("model.3.m.0", "add", False), "add"),
        (setting("model.8.m.0", "add", True), "add"),
        (setting("model.5", "m", nn.MaxPool2d(3, 1, 1)), "kernel_size"),
        (setting("model.6", "mode", "bilinear"), "mode"),
        (setting("model.7", "f", [3, -1]), "reads other layers"),
        (setting("model.3", "attention", nn.Sigmoid()), "extra 'Sigmoid'"),
        (setting("model.3", "gain", nn.Parameter(torch.ones(1))), "model.3.gain.*custom blocks"),
        (setting("model.9", "stride", torch.tensor([4.0, 8.0])), "strides"),
        (lambda theirs: delattr(theirs.model[1], "bn"), "fuse"),
        (lambda theirs: theirs.model[1].register_forward_hook(print), "hooks"),
        (setting("model", "9", fork_module("Segment")), "a segmentation model"),
        (setting("model.9", "dfl", fork_module("DFL")), "an anchor-free model"),
        (lambda theirs: theirs.yaml.pop("anchors"), "anchor-free"),
        (lambda theirs: theirs.yaml.update(backbone=[[-1, 1, "C3TR", [8]]]), "C3TR is a custom block"),
        (setting("", "names", ["cat"]), "name its 3 classes"),
        (lambda theirs: theirs.model[0].conv.weight.data.fill_(np.nan), "NaN"),
    ],
)
def test_what_would_compute_something_else_is_refused(path, model, change, message):
    theirs = their_model(model)
    change(theirs)
    with pytest.raises(InputError, match=message):
        read_checkpoint(torch_save({"model": theirs}, path))


class Command:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.system, (f"touch {self.marker}",)


def test_a_named_function_is_never_called(path, model):
    command = Command(path.with_name("marker"))
    assert read_checkpoint(torch_save({"model": their_model(model), "opt": command}, path)).names == NAMES
    for content in (command, {"model": command}):
        with pytest.raises(InputError, match="no YOLOv5 model"):
            read_checkpoint(torch_save(content, path))
    path.write_bytes(pickle.dumps(command))
    with pytest.raises(InputError, match="bare pickle"):
        read_checkpoint(path)
    assert not command.marker.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04 and no more", "cut short"),
    ],
)
def test_other_files_are_told_apart(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_checkpoint(path)


def test_a_zip_bomb_is_not_unpacked(path, model):
    torch_save({"model": their_model(model)}, path)
    sound = repacked(path, lambda _, data: data, zipfile.ZIP_DEFLATED)
    bomb = repacked(path, lambda name, data: data + bytes(2**24 * name.endswith("/0")), zipfile.ZIP_DEFLATED)
    path.write_bytes(sound)
    assert read_checkpoint(path).names == NAMES
    path.write_bytes(bomb)
    with pytest.raises(InputError, match="limit"):
        read_checkpoint(path)


def test_sizes_that_a_file_only_claims_are_not_allocated(path, model, monkeypatch):
    theirs = their_model(model)
    theirs.model[0].conv.weight.data = torch.ones(1).expand(2**20, 2**20)
    with pytest.raises(InputError, match="limit"):
        read_checkpoint(torch_save({"model": theirs}, path))
    write_checkpoint(Checkpoint(load_spec("x6"), ["cat"] * 80, model.state_dict()), path)
    monkeypatch.delattr(Checkpoint, "build")
    with pytest.raises(InputError, match="do not fit"):
        gridsight.load(path)


def test_cycles_and_shared_lists_end(path, model):
    theirs, laughs = their_model(model), []
    for _ in range(40):
        laughs = [laughs, laughs]
    theirs.yaml["more"] = laughs
    with pytest.raises(InputError, match="limits"):
        read_checkpoint(torch_save({"model": theirs}, path))
    theirs.model[0].inner = theirs
    with pytest.raises(InputError, match="limit"):
        read_checkpoint(torch_save({"model": theirs}, path))


def test_a_pickle_cannot_ask_for_memory_or_recursion():
    assert read_pickle(b"\x80\x02K\x07r\xff\xff\xff\xff.") == 7  # stored under a memo index of 4 billion
    assert read_pickle(b"\x80\x02})" + b"\x85" * 50_000 + b"Ns.") == {}  # a key that is 50,000 tuples deep
    with pytest.raises(ValueError, match="expected"):
        read_pickle(b"\x80\x02X\xff\xff\xff\x7f.")


def mutated(data, chance, span=None):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 3])):
        place = chance.randrange(*span or (len(data),))
        data[place] = chance.choice([chance.randrange(256), data[place] ^ 1, chance.choice(b"0189-[]{},")])
    return bytes(data)


@pytest.mark.parametrize("target", ["pickle", "zip", "safetensors"])
def test_damaged_files_give_a_model_or_our_error(path, target):
    backbone = [[-1, 1, "Conv", [8, 3, 8]]]
    small = {"backbone": backbone, "head": [[[0], 1, "Detect", ["nc", "anchors"]]], "anchors": [[8, 9]]}
    model, chance, refused = tiny_model(**small), random.Random(0), 0
    sound = path.with_name("sound")
    save(model, sound) if target == "safetensors" else torch_save(
        {"model": their_model(model, **small)}, sound
    )
    content = sound.read_bytes()
    for _ in range(ROUNDS):
        if target == "pickle":
            damaged = repacked(sound, lambda name, data: mutated(data, chance) if ".pkl" in name else data)
        elif target == "zip":
            damaged = mutated(content, chance, (len(content) - 1200, len(content)))
        else:
            damaged = mutated(content, chance, (0, 8 + int.from_bytes(content[:8], "little")))
        path.write_bytes(damaged)
        try:
            assert gridsight.load(path)(IMAGES).shape[2] == 8
        except InputError:
            refused += 1
    assert ROUNDS / 10 < refused < ROUNDS
