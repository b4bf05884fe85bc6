from dataclasses import fields

import numpy as np
import pytest
import torch

import gridsight
from gridsight.assign import Targets, match
from gridsight.loss import LossSettings, detection_loss
from gridsight.training.kernels import choose_kernels
from tests.assign.cases import ANCHORS, GOLDEN, as_rows, fork_model, golden_inputs, logits, random_labels
from tests.assign.test_matching import assert_same_rows
from tests.loss.test_compute_loss import loss_and_gradients

GRIDS = ((8, 12), (4, 6), (2, 3))
EXACT = {"atol": 0, "rtol": 0}


def awkward_labels(anchors, grids, anchor_t, count, seed):
    """Centres on grid lines and mid-cell, and sizes at a ratio of `anchor_t`, each give or take a bit."""
    random = np.random.default_rng(seed)
    rows = random_labels(count, seed=seed).numpy()
    level, anchor = random.integers(0, anchors.shape[:2], (count, 2)).T
    cells = np.array(grids)[level, ::-1]
    rows[:, 2:4] = random.integers(-1, 2 * cells + 2) / (2 * cells)
    rows[:, 4:] = anchors.numpy()[level, anchor] * anchor_t ** random.integers(-1, 2, (count, 2)) / cells
    rows[:, 2:] += np.spacing(rows[:, 2:]) * random.integers(-1, 2, (count, 4))
    rows[::11, 4], rows[::13, 5] = 0, -0.1
    return torch.from_numpy(rows)


@pytest.mark.parametrize(("levels", "per_level", "anchor_t"), [(3, 3, 4.0), (1, 1, 2.91), (4, 2, 1.5)])
@pytest.mark.parametrize("nearest", [False, True])
def test_the_assigner_equals_its_twin_bit_for_bit(device, levels, per_level, anchor_t, nearest):
    random = np.random.default_rng(levels)
    grids = tuple(map(tuple, random.integers(1, 90, (levels, 2)).tolist()))
    anchors = torch.from_numpy(random.uniform(0.3, 9, (levels, per_level, 2))).float()
    rows = torch.cat((awkward_labels(anchors, grids, anchor_t, 100, levels), random_labels(20)))
    matches = match(Targets.from_rows(rows, 2, 3), anchors, grids, anchor_t, nearest)
    theirs = matches.positives(compact=False)
    rows, anchors = rows.to(device), anchors.to(device)
    ours = choose_kernels("triton", device).assign(
        Targets.from_rows(rows, 2, 3), anchors, grids, anchor_t, nearest
    )
    assert 0 < theirs.real.sum() < len(theirs.real)
    for field in fields(theirs):
        torch.testing.assert_close(
            getattr(ours, field.name), getattr(theirs, field.name), check_device=False, **EXACT
        )
    preds = [torch.empty(2, per_level, *grid, 8, device=device) for grid in grids]
    torch.testing.assert_close(
        gridsight.build_targets(preds, rows, anchors, anchor_t, nearest, kernels="triton"),
        gridsight.build_targets(preds, rows, anchors, anchor_t, nearest),
        **EXACT,
    )


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_rows_loss_and_gradients_equal_the_references(device, case):
    preds, targets, anchors = golden_inputs(case)
    preds = [level.to(device) for level in preds]
    criterion = gridsight.ComputeLoss(fork_model(anchors, **case["hyp"]).to(device), kernels="triton")
    cls, boxes, indices, sizes = criterion.build_targets(preds, targets)
    on_cpu = [[part.cpu() for part in parts] for parts in (cls, boxes, *indices)]
    assert_same_rows(as_rows((*on_cpu[:2], on_cpu[2:], sizes)), case["rows"])
    loss, parts, gradients = loss_and_gradients(criterion, preds, targets)
    assert loss.shape == (1,) and not parts.requires_grad
    assert [loss.item(), *parts.tolist()] == pytest.approx([case["loss"], *case["box_obj_cls"]], rel=1e-4)
    for gradient, expected in zip(gradients, case["grad_abs_sum"], strict=True):
        sums = [part.abs().sum().item() for part in gradient.split([4, 1, case["classes"]], -1)]
        assert sums == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("classes", "hyp", "spread"),
    [
        (3, {}, 0),  # logits of 0 on labels that share edges with their anchors: ties
        (1, {"obj_pw": 2.5}, 3),
        (30, {"fl_gamma": 1.5, "cls_pw": 0.6, "obj_pw": 2, "label_smoothing": 0.1}, 3),
    ],
)
def test_the_drop_in_loss_equals_its_twin(device, classes, hyp, spread):
    # As a convolution leaves them: the channels are not adjacent.
    preds = [
        (level * spread).movedim(4, 2).contiguous().movedim(2, 4).to(device)
        for level in logits(GRIDS, 2, classes)
    ]
    tied = torch.tensor([[0, 0, 0.125, 0.3125, 1.25 / 12, 1.625 / 8], [1, 0, 0.125, 0.3125, 0.2, 1.625 / 8]])
    targets = torch.cat((random_labels(12, classes=classes), tied, tied))
    model = fork_model(**hyp).to(device)
    ours, theirs = (gridsight.ComputeLoss(model, True, True, kernels) for kernels in ("triton", "plain"))
    torch.testing.assert_close(
        loss_and_gradients(ours, preds, targets),
        loss_and_gradients(theirs, preds, targets),
        rtol=1e-4,
        atol=1e-7,
    )
    assert ours.balance == pytest.approx(theirs.balance, rel=1e-6)


@pytest.mark.parametrize(("dtype", "counts"), [(torch.float32, [40.0, 7.5, 3.0]), (torch.bfloat16, None)])
def test_the_trainers_loss_equals_its_twin(device, dtype, counts):
    torch.manual_seed(0)
    kernels, targets = choose_kernels("triton", device), Targets.from_rows(random_labels(12).to(device), 2, 3)
    positives = kernels.assign(targets, ANCHORS.to(device), GRIDS, 4.0, True)
    objectness = [(torch.randn(2, *grid, 3) * 2 - 4).to(device, dtype).permute(0, 3, 1, 2) for grid in GRIDS]
    inputs = [
        x.requires_grad_() for x in (*objectness, torch.randn(len(positives.real), 8).to(device, dtype))
    ]
    balance, given = torch.tensor([[4.0, 1.0, 0.4], [3.0, -2.0, 5.0]], device=device)
    counts = counts and torch.tensor(counts, device=device)
    results = []
    for loss in (kernels.loss, detection_loss):
        terms, by_level = loss(inputs[:-1], inputs[-1], positives, LossSettings(), balance, counts)
        results.append((terms, by_level, torch.autograd.grad(terms, inputs, given)))
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=1e-4, atol=0)
    torch.testing.assert_close(
        results[0][2], results[1][2], rtol=1e-4 if counts is not None else 1e-2, atol=1e-7
    )


@pytest.mark.parametrize(
    ("dtype", "gamma", "labels"),
    [(torch.float32, 0.5, 8), (torch.float16, 2.0, 8), (torch.bfloat16, 0.0, 8), (torch.float16, 0.0, 0)],
)
def test_extremes_stay_finite(device, dtype, gamma, labels):
    targets = random_labels(labels)
    targets[::4, 4], targets[::3, 5] = 0, 0
    preds = [(level.sign() * 1e4).to(device, dtype) for level in logits(GRIDS, 2)]
    model = fork_model(fl_gamma=gamma).to(device)
    ours, theirs = (
        loss_and_gradients(gridsight.ComputeLoss(model, nearest=True, kernels=kernels), preds, targets)
        for kernels in ("triton", "plain")
    )
    assert all(tensor.isfinite().all() for tensor in (*ours[:2], *ours[2]))
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=0)
    torch.testing.assert_close(ours[2], theirs[2], rtol=2e-2, atol=1e-4)


def test_confident_background_keeps_its_small_loss(device):
    preds = [level.to(device) - 16 for level in logits(GRIDS, 2)]
    _, parts = gridsight.ComputeLoss(fork_model().to(device), kernels="triton")(preds, random_labels(0))
    by_level = [torch.nn.functional.softplus(level[..., 4].double()).mean().item() for level in preds]
    assert parts[1].item() == pytest.approx(np.dot(by_level, [4, 1, 0.4]), rel=1e-5)


@pytest.mark.parametrize("channel", [0, 3, 4, 6])
def test_a_nan_reaches_the_loss(device, channel):
    preds = [level.to(device) for level in logits(GRIDS, 2)]
    preds[0][..., channel] = torch.nan
    loss, _ = gridsight.ComputeLoss(fork_model().to(device), kernels="triton")(preds, random_labels(8))
    assert loss.isnan()


@pytest.mark.parametrize("bad", [(0, 2), (0, -1), (1, 3), (2, torch.nan), (5, torch.inf)])
def test_a_row_out_of_range_reaches_no_cell(device, bad, monkeypatch):
    preds, targets = [level.to(device) for level in logits(GRIDS, 2)], random_labels(8)
    expected = gridsight.build_targets(preds, targets[1:], ANCHORS, nearest=True)
    targets[0, bad[0]] = bad[1]
    if device.type == "cpu":
        with pytest.raises(gridsight.InputError, match="targets row 0"):
            gridsight.build_targets(preds, targets, ANCHORS, kernels="triton")
        monkeypatch.setattr(Targets, "from_rows", lambda *_: None)  # a GPU goes without this check
    found = gridsight.build_targets(preds, targets, ANCHORS, nearest=True, kernels="triton")
    torch.testing.assert_close(found, expected, **EXACT)


@pytest.mark.parametrize("kernels", ["plain", "triton"])
def test_training_goes_on_after_a_call_in_inference_mode(device, kernels):
    preds, targets = [level.to(device) for level in logits([(3, 5)] * 3, 2)], random_labels(4)
    criterion = gridsight.ComputeLoss(fork_model().to(device), autobalance=True, kernels=kernels)
    with torch.inference_mode():
        validated, _ = criterion(preds, targets)
    assert loss_and_gradients(criterion, preds, targets)[0].item() == pytest.approx(
        validated.item(), rel=1e-3
    )


def test_levels_that_disagree_are_refused(device):
    preds = [level.to(device) for level in logits(GRIDS, 2)]
    criterion = gridsight.ComputeLoss(fork_model().to(device), kernels="triton")
    with pytest.raises(gridsight.InputError, match="one batch size"):
        criterion([*preds[:2], preds[2][:1]], random_labels(8))
