import copy
from dataclasses import replace

import pytest
import torch

from gridsight.data.loader import Batch
from gridsight.model import Detector, ModelSpec
from gridsight.training import muon
from gridsight.training import step as stepping
from gridsight.training.cluster import Cluster
from gridsight.training.flat import FlatWeights
from gridsight.training.kernels import Kernels, choose_kernels
from gridsight.training.optimizer import Optimizer
from gridsight.training.recipe import choose_recipe
from gridsight.training.schedule import Schedule
from gridsight.training.settings import Settings
from gridsight.training.step import Step
from tests.assign.cases import random_labels
from tests.training.tiny import TINY

CPU = torch.device("cpu")
YOLOV5 = Settings("data", recipe="yolov5", epochs=100, imgsz=64)


def tiny_model():
    torch.manual_seed(0)
    return Detector(ModelSpec.from_config(TINY, "tiny")).to(memory_format=torch.channels_last)


def schedule_of(settings, batches=50):
    return Schedule(choose_recipe(settings, batches), settings.epochs, batches, settings.cos_lr)


def make_step(kernels, settings=YOLOV5, device=CPU):
    return Step(tiny_model(), settings, choose_recipe(settings, 50), kernels, Cluster(device))


def a_batch():
    return Batch(torch.rand(2, 3, 64, 64), random_labels(9), [0, 1], 2)


def test_the_yolov5_schedule():
    schedule = schedule_of(YOLOV5)
    assert schedule.rates(0, 1)[:3] == pytest.approx((0, 0.1, 0.8))
    rate = 0.01 * (0.99 * 0.99 + 0.01)  # in the second epoch of 100, half-way through the warm-up
    assert schedule.rates(75, 1)[:3] == pytest.approx((rate / 2, (0.1 + rate) / 2, (0.8 + 0.937) / 2))
    assert schedule.rates(2549, 1)[:3] == pytest.approx((0.00505, 0.00505, 0.937))
    assert schedule.rates(0, 2000).average_share == pytest.approx(1 - 0.9999 * (1 - 1 / torch.e))
    assert [schedule.batches_per_update(batch) for batch in (0, 50, 100, 150, 9999)] == [1, 2, 3, 4, 4]
    assert schedule_of(YOLOV5, batches=5).recipe.warmup_batches == 100
    assert schedule_of(replace(YOLOV5, cos_lr=True)).rates(1250, 1).rate == pytest.approx(
        0.01 * (0.01 + 0.99 * 0.853553)
    )


def test_gains_scale_with_levels_classes_and_size():
    gains = choose_recipe(YOLOV5, 50).loss_settings(levels=4, classes=20, image_size=320)
    assert (gains.box, gains.obj, gains.cls) == pytest.approx((0.0375, 0.1875, 0.09375))


@pytest.mark.parametrize("recipe", ["tuned", "yolov5"])
def test_given_hyp_values_win_and_a_bare_rate_means_sgd(recipe):
    hyp = {"lr0": 0.02, "warmup_epochs": 7.0, "close_mosaic": 0.5, "momentum": 0.5, "cls": 0.1, "scale": 0.2}
    settings = Settings("data", recipe=recipe, hyp=hyp)
    chosen = choose_recipe(settings, 50)
    assert hyp.items() <= chosen.hyp.items() and (chosen.optimizer, chosen.warmup_batches) == ("SGD", 350)
    assert [chosen.augmentation(epoch, settings).mosaic for epoch in (49, 50)] == [1, 0]


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_updates_equal_torch_optim(kind):
    model = tiny_model()
    twin, flat = copy.deepcopy(model), FlatWeights(model)
    optimizer, schedule = (
        Optimizer(flat, kind, 0.05, "model.5."),
        schedule_of(replace(YOLOV5, optimizer=kind)),
    )
    named = dict(twin.named_parameters())
    groups = [
        {"params": [p for p in named.values() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for name, p in named.items() if name.endswith("bn.weight")]},
        {"params": [p for name, p in named.items() if name.endswith("bias")]},
    ]
    options = {"momentum": 0.9, "nesterov": True} if kind == "SGD" else {"betas": (0.937, 0.999)}
    oracle = getattr(torch.optim, kind)(groups, lr=1, weight_decay=0, **options)
    average = copy.deepcopy(named)
    for update in range(1, 6):
        rates = schedule.rates(20 * update, update)._replace(average_share=0.25)
        for name, view in flat.views(optimizer.gradient).items():
            named[name].grad = view.normal_(0, 0.05 * update).clone()
        torch.nn.utils.clip_grad_norm_(named.values(), 10)
        for group, rate in zip(oracle.param_groups, (rates.rate, rates.rate, rates.bias_rate), strict=True):
            group.update(lr=rate, momentum=rates.momentum)
        oracle.step()
        optimizer.update(torch.tensor(rates))
        average = {name: 0.75 * average[name] + 0.25 * named[name].detach() for name in named}
    torch.testing.assert_close(dict(model.named_parameters()), named, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(
        {name: flat.views(optimizer.average)[name] for name in named}, average, atol=2e-5, rtol=1e-4
    )


def test_muon_steps_along_the_gradients_singular_vectors_with_even_lengths():
    flat = FlatWeights(tiny_model())
    optimizer, before = Optimizer(flat, "Muon", 0, "model.5."), flat.vector.clone()
    optimizer.gradient.normal_(0, 0.01)
    name = "model.4.conv.weight"
    gradient = (
        flat.views(optimizer.gradient)[name]
        .mul_(torch.logspace(0, 1, 16)[:, None, None, None])
        .flatten(1)
        .clone()
    )
    optimizer.update(torch.tensor([1.0, 0, 0.9, 0.1, 0.001, 1]))
    moved = flat.views(before - flat.vector)[name].flatten(1)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    core = left.T @ moved @ right.T / (0.2 * 144**0.5)
    assert core.diagonal().min() > 0.65 and core.diagonal().max() < 1.25
    assert (core - core.diagonal().diag()).abs().max() < 1e-3


@pytest.mark.parametrize("shape", [(64, 576), (64, 9), (1, 5)])
@pytest.mark.parametrize("scale", [10, 1e-9, 0])
def test_muons_iteration_on_gram_matrices_equals_that_on_the_gradients(shape, scale):
    torch.manual_seed(0)
    x = torch.randn(3, *shape) * torch.logspace(0, -4, shape[0])[:, None] * scale
    exact = x.double() / (x.double().norm(dim=(1, 2), keepdim=True) + 1e-12)
    a, b, c = muon.NEWTON_SCHULZ
    for _ in range(muon.NEWTON_SCHULZ_STEPS):
        gram = exact @ exact.mT
        exact = a * exact + (b * gram + c * gram @ gram) @ exact
    torch.testing.assert_close(muon.orthogonalising(x @ x.mT) @ x, exact.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_a_non_finite_batch_changes_nothing(kernels):
    step, rates = make_step(choose_kernels(kernels, CPU)), schedule_of(YOLOV5).rates(50, 1)
    assert step(a_batch(), rates).isfinite().all()
    step(a_batch(), None)
    before, bad = copy.deepcopy((step.state(), step.optimizer.average)), a_batch()
    bad.images[0, 0, 5, 5] = torch.nan
    assert step(bad, None).isnan().all()
    torch.testing.assert_close((step.state(), step.optimizer.average), before, atol=0, rtol=0)
    step(bad, rates)
    assert all(
        tensor.isfinite().all() for tensor in (*step.state().values(), *step.averaged_weights.values())
    )


def test_float16_scaling_gives_the_same_gradient_and_backs_off_on_overflow(monkeypatch):
    batch, exact = a_batch(), make_step(Kernels())
    monkeypatch.setattr(stepping, "working_dtype", lambda device: torch.float16)
    half = make_step(Kernels())
    exact(batch, None)
    half(batch, None)
    assert (
        half.optimizer.gradient - exact.optimizer.gradient
    ).norm() < 0.05 * exact.optimizer.gradient.norm()
    half.scale.fill_(2.0**40)
    gradient = half.optimizer.gradient.clone()
    assert half(batch, None).isfinite().all()
    assert torch.equal(half.optimizer.gradient, gradient) and half.scale <= stepping.MAX_SCALE


@pytest.mark.parametrize(
    ("settings", "batches", "optimizer", "batches_per_update"),
    [
        (Settings("data"), 13, "Muon", 1),
        (Settings("data", batch_size=2), 50, "Muon", 8),
        (Settings("data", batch_size=2, epochs=1), 3, "Muon", 3),
        (Settings("data", epochs=300), 7400, "SGD", 4),
    ],
)
def test_the_tuned_recipe_follows_the_runs_length(settings, batches, optimizer, batches_per_update):
    recipe = choose_recipe(settings, batches)
    assert (recipe.optimizer, recipe.batches_per_update, recipe.every_label) == (
        optimizer,
        batches_per_update,
        True,
    )
