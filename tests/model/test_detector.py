import copy
import random

import pytest
import torch
import yaml

import gridsight
from gridsight.assign import Targets, match
from gridsight.loss import LossSettings, detection_loss
from gridsight.model import Detector, ModelSpec, load_spec
from tests.assign.cases import random_labels

PARAMETERS = {
    "n": (1_872_157, 3_246_940),
    "s": (7_235_389, 12_626_620),
    "m": (21_190_557, 35_731_932),
    "l": (46_563_709, 76_770_172),
    "x": (86_749_405, 140_794_780),
}


@pytest.mark.parametrize("size", PARAMETERS)
def test_parameter_counts_and_strides(size):
    for suffix, count, strides in zip(
        ("", "6"), PARAMETERS[size], ([8, 16, 32], [8, 16, 32, 64]), strict=True
    ):
        with torch.device("meta"):
            model = Detector(load_spec(f"yolov5{size}{suffix}"))
        assert sum(parameter.numel() for parameter in model.parameters()) == count
        assert model.head.strides == strides


@pytest.mark.parametrize("compact", [True, False])
def test_the_sparse_head_gives_the_dense_heads_loss_and_gradients(compact):
    torch.manual_seed(0)
    model, images, labels = (
        Detector(load_spec("n").changed(nc=3)),
        torch.rand(2, 3, 64, 96),
        random_labels(12),
    )
    dense, _ = gridsight.ComputeLoss(model)(model(images), labels)
    positives = match(Targets.from_rows(labels, 2, 3), model.head.anchors, model.grids(64, 96)).positives(
        compact
    )
    outputs = model.head.sparse(model.features(images), positives)
    sparse = 2 * detection_loss(*outputs, positives, LossSettings(), torch.tensor([4, 1, 0.4]))[0].sum(
        0, keepdim=True
    )
    torch.testing.assert_close(sparse, dense)
    weights = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(sparse, weights), torch.autograd.grad(dense, weights), atol=1e-4, rtol=1e-3
    )


def test_folding_batch_norm_keeps_the_rows():
    torch.manual_seed(0)
    model, images = Detector(load_spec("n")), torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        for _ in range(20):
            model(images)
        torch.testing.assert_close(
            copy.deepcopy(model).fold_batch_norm()(images), model.eval()(images), atol=1e-3, rtol=1e-4
        )


def test_same_padding_pads_after_and_centered_on_both_sides():
    x = torch.rand(1, 16, 8, 8)
    for rule, amounts in (("same", (0, 1, 0, 1)), ("centered", (1, 1, 1, 1))):
        conv = Detector(load_spec("n").changed(padding=rule)).model[1].conv
        torch.testing.assert_close(
            conv(x), torch.conv2d(torch.nn.functional.pad(x, amounts), conv.weight, stride=2)
        )


def test_an_input_of_the_wrong_size_is_explained():
    with pytest.raises(gridsight.InputError, match="multiples of 32"):
        Detector(load_spec("n"))(torch.zeros(1, 3, 50, 64))


OLD_STYLE = """
nc: 2
depth_multiple: 0.5
width_multiple: 0.25
activation: nn.LeakyReLU(0.1)
anchors: 2
backbone:
  [[-1, 1, Focus, [32, 3]], [-1, 1, DWConv, [64, 3, 2]], [-1, 4, Bottleneck, [64]],
   [-1, 1, Conv, [64, 3, 2]], [-1, 1, SPP, [64, [3, 5]]]]
head:
  [[-1, 1, nn.Upsample, [None, 2, 'nearest']], [[-1, 2], 1, Concat, [1]], [-1, 3, BottleneckCSP, [64, False]],
   [[7, 4], 1, Detect, [nc, anchors]]]
"""


def test_a_yaml_with_other_blocks(tmp_path):
    (tmp_path / "old.yaml").write_text(OLD_STYLE)
    model = Detector(load_spec(tmp_path / "old.yaml"))
    assert [level.shape for level in model(torch.rand(1, 3, 16, 24))] == [(1, 2, 4, 6, 7), (1, 2, 2, 3, 7)]
    assert model.model[1].act.negative_slope == 0.1 and model.spec.placeholder_anchors
    assert model.state_dict()["model.2.1.cv2.conv.weight"].shape == (16, 8, 3, 3)
    assert model.spec.changed() == model.spec


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("DWConv", "\"__import__('os').getcwd()\"", "layer 1: .* custom block"),
        ("[32, 3]", "[\"open('x')\", 3]", "layer 0: the width is"),
        ("nn.LeakyReLU(0.1)", "exit()", "activation"),
        ("Detect", "Segment", "segmentation"),
        ("[-1, 2]", "[-1, 9]", "earlier layers"),
        ("[-1, 2]", "[-1, 3]", "strides"),
        ("anchors: 2", "anchors: [[1, 2]]", "2 equally long"),
        ("anchors: 2", "", "anchor-free"),
        ("width_multiple: 0.25", "width_multiple: 100", "limit is 1,000,000,000"),
        ("depth_multiple: 0.5", "depth_multiple: 1000000000", "depth_multiple"),
        ("-1, 4, B", "-1, 999999999, B", "repeats"),
        ("nc: 2", "nc: 0", "nc is 0"),
    ],
)
def test_a_bad_yaml_is_refused_with_its_cause(tmp_path, old, new, words):
    text = OLD_STYLE.replace(old, new)
    (tmp_path / "bad.yaml").write_text(
        text.replace("Conv, [64, 3, 2]], [-1, 1, SPP", "Conv, [640, 3, 2]], [-1, 1, SPP")
    )
    with pytest.raises(gridsight.InputError, match=f"bad.yaml: .*{words}"):
        load_spec(tmp_path / "bad.yaml")


def test_any_damage_to_a_yaml_gives_a_working_network_or_our_error():
    chance = random.Random(0)
    junk = [
        None,
        -1,
        0,
        1,
        2,
        3,
        7,
        0.5,
        1e30,
        float("nan"),
        True,
        "None",
        "Conv",
        "C3",
        "Concat",
        [],
        [1, 2],
        {"a": 1},
    ]
    built = 0
    for _ in range(1500):
        config = yaml.load(OLD_STYLE, yaml.CSafeLoader)
        parent, key = config, chance.choice([*config, "backbone", "head"] * 2)
        while isinstance(parent[key], list) and chance.random() < 0.85:
            parent, key = parent[key], chance.randrange(len(parent[key]))
        parent[key] = chance.choice(junk)
        try:
            spec = ModelSpec.from_config(config, "fuzz")
        except gridsight.InputError:
            continue
        model, side = Detector(spec), 2 * spec.size_multiple
        assert tuple(level.shape[2:4] for level in model(torch.rand(1, 3, side, side))) == model.grids(
            side, side
        )
        built += 1
    assert 50 < built < 1000
