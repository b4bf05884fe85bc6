from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import yaml

import gridsight
from gridsight.data.demo import write_shapes
from gridsight.data.loader import Batch
from gridsight.model import Detector, load_spec
from gridsight.model.fused import BlockKernels, fused_blocks
from gridsight.training.cluster import Cluster
from gridsight.training.graph import EAGER_CALLS
from gridsight.training.kernels import choose_kernels
from gridsight.training.recipe import choose_recipe
from gridsight.training.step import Step
from tests.assign.cases import random_labels
from tests.training.test_step import YOLOV5, make_step, schedule_of
from tests.training.tiny import TINY

TRITON = pytest.param("triton", marks=pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"))


def batches(device, label_counts):
    torch.manual_seed(0)
    return [
        Batch(
            torch.rand(2, 64, 64, 3).to(device).permute(0, 3, 1, 2),
            random_labels(count, seed=seed).to(device),
            [],
            2,
        )
        for seed, count in enumerate(label_counts)
    ]


def train_on(batches, kernels, settings, device):
    """The step, each batch's terms, and how far the trained weights moved."""
    step, schedule = make_step(choose_kernels(kernels, device), settings, device), schedule_of(settings)
    start = step.weights.vector.clone()
    terms = [step(batch, schedule.rates(20 * n + 100, n + 1)).clone() for n, batch in enumerate(batches)]
    return step, torch.stack(terms), (step.weights.vector - start)[step.weights.trained]


def test_a_triton_step_equals_a_plain_one(device):
    tolerance = 1e-3 if device.type == "cpu" else 0.15  # a GPU works in half precision
    ours, theirs = (
        train_on(batches(device, [8]), kernels, YOLOV5, device) for kernels in ("triton", "plain")
    )
    torch.testing.assert_close(ours[1], theirs[1], rtol=tolerance / 5, atol=0)
    assert (ours[2] - theirs[2]).norm() < tolerance * theirs[2].norm()


@pytest.mark.parametrize("kernels", ["plain", "auto", TRITON])
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "Muon"])
def test_replayed_steps_equal_eager_ones(gpu, kernels, optimizer):
    # The label slots grow once, which captures a second graph; then the first is replayed again.
    given = batches(gpu, [16] * 5 + [32] * 5 + [16] * 2)
    settings = replace(YOLOV5, optimizer=optimizer, hyp={"lr0": 1e-3})
    # `rect` stands for changing shapes, which are never captured.
    replayed, eager = (train_on(given, kernels, replace(settings, rect=rect), gpu) for rect in (False, True))
    torch.testing.assert_close(replayed[1], eager[1], rtol=0.02, atol=0)
    # Atomic sums in half precision differ from run to run, and Adam magnifies the smallest gradients.
    assert (replayed[2] - eager[2]).norm() < (0.05 if optimizer == "SGD" else 0.25) * eager[2].norm()


@pytest.mark.parametrize("kernels", ["plain", "auto", TRITON])
def test_a_replay_never_waits_and_keeps_a_nan_from_the_weights(gpu, kernels):
    *given, spoiled = batches(gpu, [16] * 5)
    step, _, _ = train_on(given, kernels, YOLOV5, gpu)
    spoiled.images[0, 0, 5, 5] = torch.nan
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = step(spoiled, schedule_of(YOLOV5).rates(200, 5))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms.isnan().all() and step.weights.vector.isfinite().all()


def test_gradients_from_the_side_stream_equal_eager_ones(gpu):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    batch = Batch(torch.rand(16, 320, 320, 3).to(gpu).permute(0, 3, 1, 2), random_labels(32).to(gpu), [], 16)
    settings, kernels = replace(YOLOV5, imgsz=320, batch_size=16), choose_kernels("triton", gpu)
    step = Step(Detector(load_spec("n")), settings, choose_recipe(settings, 10), kernels, Cluster(gpu))
    gradients = []
    for _ in range(EAGER_CALLS + 3):
        step(batch, None)
        gradients.append(step.weights.views(step.optimizer.gradient.clone()))
        step.optimizer.gradient.zero_()
    for name, eager in gradients[0].items():
        assert max((each[name] - eager).norm() for each in gradients[1:]) <= 0.1 * eager.norm(), name


def test_features_stay_in_half_precision(gpu):
    model = Detector(load_spec("n")).to(gpu, memory_format=torch.channels_last)
    upsample = fused_blocks(model, BlockKernels())[11]
    with torch.autocast("cuda", torch.float16):
        assert upsample(torch.rand(1, 128, 2, 2, device=gpu).half()).dtype == torch.float16


@pytest.mark.parametrize("kernels", ["plain", "auto", TRITON])
@pytest.mark.parametrize(
    "options", [{}, {"cache": "disk", "multi_scale": True}], ids=["resident", "streamed"]
)
def test_a_whole_run_learns(gpu, kernels, options, tmp_path):
    data, cfg = write_shapes(tmp_path / "shapes", {"train": 60, "val": 8}, 64), tmp_path / "tiny.yaml"
    cfg.write_text(yaml.safe_dump(TINY))
    result = gridsight.train(
        data,
        cfg=cfg,
        epochs=12,
        imgsz=64,
        batch_size=8,
        device=0,
        kernels=kernels,
        project=tmp_path / "runs",
        **options,
    )
    assert result.history[-1]["train/box_loss"] < result.history[0]["train/box_loss"]
    assert not any(row["x/skipped_batches"] for row in result.history)
    assert (result.folder / "train_batch0.jpg").exists()
