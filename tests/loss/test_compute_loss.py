import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchvision.ops import complete_box_iou

import gridsight
from gridsight.boxes import to_corners
from gridsight.loss.terms import complete_iou
from tests.assign.cases import ANCHORS, GOLDEN, fork_model, golden_inputs, logits, random_labels

GRIDS = ((16, 20), (8, 10), (4, 5))


def loss_and_gradients(criterion, preds, targets):
    preds = [level.detach().requires_grad_() for level in preds]
    loss, parts = criterion(preds, targets)
    return loss, parts, torch.autograd.grad(loss, preds)


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_loss_and_gradients_equal_the_references(case):
    preds, targets, anchors = golden_inputs(case)
    criterion = gridsight.ComputeLoss(fork_model(anchors, **case["hyp"]))
    loss, parts, gradients = loss_and_gradients(criterion, preds, targets)
    assert loss.shape == (1,) and parts.shape == (3,) and not parts.requires_grad
    assert loss.item() == pytest.approx(case["loss"], rel=1e-4)
    assert parts.tolist() == pytest.approx(case["box_obj_cls"], rel=1e-4)
    for gradient, expected in zip(gradients, case["grad_abs_sum"], strict=True):
        sums = [part.abs().sum().item() for part in gradient.split([4, 1, case["classes"]], -1)]
        assert sums == pytest.approx(expected, rel=1e-4)
    assert [len(cls) for cls in criterion.build_targets(preds, targets)[0]] == list(map(len, case["rows"]))


def test_complete_iou_agrees_with_torchvision():
    first, second = (random_labels(200, seed=seed)[:, 2:] * 20 for seed in (1, 2))
    expected = complete_box_iou(to_corners(first), to_corners(second)).diagonal()
    torch.testing.assert_close(complete_iou(first[:, :2], first[:, 2:], second), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_label_order_does_not_matter(seed):
    criterion, preds, targets = (
        gridsight.ComputeLoss(fork_model()),
        logits(GRIDS, 2),
        random_labels(300, seed=seed),
    )
    shuffled = targets[torch.randperm(300, generator=torch.Generator().manual_seed(seed))]
    torch.testing.assert_close(
        loss_and_gradients(criterion, preds, targets),
        loss_and_gradients(criterion, preds, shuffled),
        rtol=1e-5,
        atol=1e-8,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("labels", ["none", "zero-size", "ordinary"])
def test_extremes_stay_finite(dtype, gamma, labels):
    targets = random_labels(0 if labels == "none" else 60)
    if labels == "zero-size":
        targets[::2, 4], targets[::3, 5] = 0, 0
    preds = [(level.sign() * 1e4).to(dtype) for level in logits(GRIDS, 2)]
    loss, parts, gradients = loss_and_gradients(
        gridsight.ComputeLoss(fork_model(fl_gamma=gamma), nearest=True), preds, targets
    )
    assert loss.dtype == torch.float32 and loss > 0
    assert all(tensor.isfinite().all() for tensor in (loss, parts, *gradients))


def test_permuted_predictions_give_the_same_gradients():
    criterion, preds, targets = gridsight.ComputeLoss(fork_model()), logits(GRIDS, 2), random_labels(30)
    permuted = [level.movedim(4, 2).contiguous().movedim(2, 4) for level in preds]
    torch.testing.assert_close(
        loss_and_gradients(criterion, preds, targets), loss_and_gradients(criterion, permuted, targets)
    )


def test_it_never_reads_a_value_off_the_device():
    # Tensors on the meta device have shapes and no values, so any wait for one raises.
    preds = [level.to("meta") for level in logits(GRIDS, 2)]
    criterion = gridsight.ComputeLoss(
        fork_model(fl_gamma=1.5, cls_pw=2).to("meta"), autobalance=True, nearest=True
    )
    _, parts, gradients = loss_and_gradients(criterion, preds, random_labels(9).to("meta"))
    assert parts.is_meta and [gradient.shape for gradient in gradients] == [level.shape for level in preds]


def test_autobalance_drifts_towards_each_levels_inverse_loss():
    criterion, preds = gridsight.ComputeLoss(fork_model(), autobalance=True), logits(GRIDS)
    first, _ = criterion(preds, random_labels(0))
    by_level = [nn.functional.softplus(level[..., 4]).mean().item() for level in preds]
    assert first.item() == pytest.approx(4 * by_level[0] + by_level[1] + 0.4 * by_level[2])
    drifted = [weight * 0.9999 + 0.0001 / loss for weight, loss in zip([4, 1, 0.4], by_level, strict=True)]
    assert criterion.balance == pytest.approx([weight / drifted[1] for weight in drifted], rel=1e-6)


def test_seven_levels_and_a_balance_of_ones_own():
    criterion, preds = gridsight.ComputeLoss(fork_model(ANCHORS[:1].repeat(7, 1, 1))), logits([(4, 4)] * 7)
    assert criterion.balance == pytest.approx([4, 1, 0.25, 0.06, 0.02, 0.02, 0.02])
    criterion.balance = [0] * 6 + [1]
    assert criterion(preds, random_labels(0))[0].item() == pytest.approx(
        nn.functional.softplus(preds[6][..., 4]).mean().item()
    )


def test_through_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    preds, targets, model = logits(GRIDS, 2), random_labels(20), fork_model(box=0.2)
    expected = gridsight.ComputeLoss(model)(preds, targets)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        torch.testing.assert_close(gridsight.ComputeLoss(wrapped)(preds, targets), expected)
        wrapped.hyp = model.hyp
        del model.hyp
        torch.testing.assert_close(gridsight.ComputeLoss(wrapped)(preds, targets), expected)
    finally:
        dist.destroy_process_group()
