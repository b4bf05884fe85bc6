import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image

import gridsight
from gridsight import InputError
from gridsight.inference.suppression import VALIDATION, Suppression, suppress
from gridsight.inference.torch_engine import TorchEngine
from tests.inference.tiny import OLDER, picture, tiny_model, write_picture, write_video

PIXELS = picture(1)
BATCH = np.stack([PIXELS, picture(2)])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def model():
    return tiny_model().cpu()


@pytest.mark.parametrize("kind", ["checkpoint", "dynamic", "fixed with nms"])
def test_golden_detections(shared, tmp_path, kind):
    weights = shared / "weights" / "bccd_yolov5n.pt"
    if kind != "checkpoint":
        pytest.importorskip("onnx")
        options = {"dynamic": True} if kind == "dynamic" else {"nms": True, "img": (256, 320)}
        weights = gridsight.export(weights, tmp_path, **options)
    model = gridsight.load(weights, "cpu")
    for name, rows in json.loads((shared / "golden" / "bccd_yolov5n_detections.json").read_text()).items():
        found = model.predict(shared / "data" / "bccd" / "JPEGImages" / name, img=320)
        np.testing.assert_allclose(
            np.column_stack([found.boxes, found.scores, found.classes]), rows, atol=0.01
        )


@pytest.mark.parametrize(
    "changes", [{}, {"backbone": OLDER}, {"padding": "same"}, {"activation": "nn.ReLU()"}]
)
@pytest.mark.parametrize("dense", [False, True])
def test_the_engine_gives_what_the_plain_network_does_and_leaves_it_alone(changes, dense):
    model = tiny_model(**changes)
    before = copy.deepcopy(model.state_dict())
    engine = TorchEngine(model)
    engine.on_gpu = dense  # takes the path of a GPU, short of its kernels
    rows = model(torch.from_numpy(BATCH).permute(0, 3, 1, 2) / 255).detach().numpy()
    for found, own in zip(engine.detect(BATCH, Suppression(0.1)), rows, strict=True):
        assert len(found)
        np.testing.assert_allclose(found, suppress(own, Suppression(0.1)), atol=1e-3)
    torch.testing.assert_close(model.state_dict(), before)


@needs_gpu
@pytest.mark.parametrize("settings", [Suppression(0.1), VALIDATION])
@pytest.mark.parametrize("half", [False, True])
def test_replayed_graphs_give_what_plain_calls_do(settings, half):
    model = tiny_model().cuda()
    replayed, plain = TorchEngine(model, half, replay=True), TorchEngine(model, half)
    for seed in range(12):
        batch = picture(seed, 48 + seed % 2 * 16)[None]
        np.testing.assert_allclose(replayed.detect(batch, settings), plain.detect(batch, settings), atol=1e-2)


def test_every_kind_of_input_gives_the_same(model, tmp_path):
    expected = model.predict(PIXELS)
    assert len(expected)
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    path = write_picture(tmp_path / "a.png", 1)
    kinds = [path, str(path), Image.open(path), Image.fromarray(PIXELS).convert("RGBA"), tensor, tensor / 255]
    kinds += [PIXELS / 255, PIXELS.astype(float), PIXELS.astype(int), PIXELS.astype(np.uint16) << 8]
    kinds += [PIXELS[..., ::-1].copy()[..., ::-1], tensor.numpy(), (tensor / 255).requires_grad_()]
    several = [*model.predict(kinds), *model.predict(torch.stack([tensor] * 2)), *model.predict(tmp_path)]
    assert len(several) == len(kinds) + 3
    for found in [*map(model.predict, kinds), *several]:
        np.testing.assert_array_equal(found.boxes, expected.boxes)
    assert model.predict([]) == []
    assert model.predict(PIXELS[..., 0]).size == (64, 48)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((5, 5, 7)), {}, "shape"),
        (np.zeros((0, 5, 3)), {}, "shape"),
        (PIXELS / 64 - 2, {}, "normalising"),
        (PIXELS * np.nan, {}, "values"),
        (None, {}, "NoneType"),
        ("absent.jpg", {}, "does not exist"),
        (["absent.jpg"], {}, "cannot be opened"),
        (PIXELS, {"conf": 25}, "between 0 and 1"),
        (PIXELS, {"img": 0}, "at least 1"),
        (PIXELS, {"img": 10**6}, "limit"),
        (PIXELS, {"classes": [3]}, "no such class"),
        (PIXELS, {"tile": 2}, "at least 32"),
    ],
)
def test_bad_input_is_named(model, image, options, message):
    with pytest.raises(InputError, match=message):
        model.predict(image, **options)


def test_classes_by_number_or_name(model):
    everything = model.predict(PIXELS, conf=0.05)
    assert len(set(everything.names)) > 1
    for classes in (2, "owl", np.array([2])):
        assert (
            model.predict(PIXELS, conf=0.05, classes=classes).to_dict()
            == everything[everything.classes == 2].to_dict()
        )


def test_a_change_of_weights_shows_in_the_next_prediction():
    model = tiny_model()
    assert len(model.predict(PIXELS))
    twin = copy.deepcopy(model)
    with torch.no_grad():
        model.model[0].bn.weight.zero_()
    assert model.predict(PIXELS).to_dict() != twin.predict(PIXELS).to_dict()


def test_a_mirrored_view_is_mirrored_back(model):
    engine, images = TorchEngine(model, augment=True), torch.from_numpy(BATCH).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        expected = model(images.flip(3))
        expected[..., 0] = 64 - expected[..., 0]
        torch.testing.assert_close(
            engine._view_rows(images, 1, True, slice(None)), expected, atol=1e-3, rtol=0
        )
    assert model.predict(PIXELS, augment=True).to_dict() != model.predict(PIXELS).to_dict()


def test_detections_print_convert_and_draw(model, tmp_path):
    found = model.predict(write_picture(tmp_path / "a.png", 1))
    plain = json.loads(json.dumps(found.to_dict()))
    assert (plain["image"], plain["names"]) == (str(tmp_path / "a.png"), found.names)
    assert list(found.to_records()[0].values()) == [
        *plain["boxes"][0],
        *(plain[key][0] for key in ("scores", "classes", "names")),
    ]
    assert len(repr(found[:2]).splitlines()) == 4 and "no detections" in repr(found[:0])
    assert sum(1 for _ in found) == len(found)
    assert (np.asarray(found[:0].draw()) == PIXELS).all() and (np.asarray(found.draw()) != PIXELS).any()
    assert found._repr_png_().startswith(b"\x89PNG")


def test_a_video_is_streamed(model, tmp_path):
    video = write_video(tmp_path / "clip.avi", 7)
    assert [found.frame for found in model.stream(video, vid_stride=2)] == [1, 2, 3]
    with pytest.raises(InputError, match="stream"):
        model.predict(video)


def test_an_engine_that_folds_nothing_gives_the_same_rows():
    model, pixels = tiny_model().eval(), torch.from_numpy(BATCH)
    with torch.inference_mode():
        folded, unfolded = (TorchEngine(model, fold=fold).rows(pixels) for fold in (True, False))
    torch.testing.assert_close(unfolded, folded, atol=1e-3, rtol=1e-4)
