import copy

import pytest
import torch
import torch.nn.functional as F

from gridsight.model import Detector, load_spec
from gridsight.model.blocks import batch_norm
from gridsight.model.fused import BlockKernels, fused_blocks, to_blocks
from gridsight.model.norm_silu import Branch, norm_silu
from gridsight.training.kernels import choose_kernels

KERNELS = choose_kernels("auto", torch.device("cpu")).blocks


def random_norm(channels):
    norm = batch_norm(channels)
    with torch.no_grad():
        norm.weight.normal_(0, 3)
        norm.bias.normal_(0, 3)
    return norm


@pytest.mark.parametrize("shape", [(2, 16, 40, 30), (3, 5, 7, 3), (1, 130, 1, 2), (2, 1, 3, 3)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_norm_silu_equals_its_twin(shape, layout):
    torch.manual_seed(0)
    batch, channels, *size = shape
    both = (torch.randn(batch, 2 * channels, *size) * 2 + 5).contiguous(memory_format=layout).requires_grad_()
    shortcut = torch.randn(shape, requires_grad=True)
    norms = torch.nn.ModuleList([random_norm(channels), random_norm(channels)])
    twins = copy.deepcopy(norms).double()
    first, second = both.chunk(2, 1)
    fused = norm_silu(KERNELS.norm, Branch(first, norms[0], shortcut), Branch(second, norms[1]))
    plain = torch.cat((shortcut + F.silu(twins[0](first.double())), F.silu(twins[1](second.double()))), 1)
    close = {"atol": 3e-4, "rtol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(fused, plain, **close)
    for norm, twin in zip(norms, twins, strict=True):
        torch.testing.assert_close(
            (norm.running_mean, norm.running_var), (twin.running_mean, twin.running_var), **close
        )
    weight = torch.randn_like(fused)
    torch.testing.assert_close(
        torch.autograd.grad(fused, [both, shortcut, *norms.parameters()], weight),
        torch.autograd.grad(plain, [both, shortcut, *twins.parameters()], weight.double()),
        **close,
    )


def test_a_nan_stays_a_nan():
    x = torch.randn(2, 8, 4, 4)
    x[1, 3, 2, 2] = torch.nan
    result = norm_silu(KERNELS.norm, Branch(x, batch_norm(8)))
    assert result.isnan().all((0, 2, 3)).tolist() == [channel == 3 for channel in range(8)]


@pytest.mark.parametrize(
    ("cfg", "rule", "kernels"), [("n", "centered", True), ("n6", "same", True), ("n", "same", False)]
)
def test_the_fused_network_equals_the_plain_one(cfg, rule, kernels):
    torch.manual_seed(0)
    model = Detector(load_spec(cfg).changed(nc=2, padding=rule)).to(memory_format=torch.channels_last)
    twin, images = copy.deepcopy(model), torch.rand(3, 3, 128, 192)
    fused = model.features(
        images, fused_blocks(model, KERNELS if kernels else BlockKernels(image_blocks=to_blocks))
    )
    plain = twin.features(images)
    torch.testing.assert_close(fused, plain, atol=2e-3, rtol=1e-3)
    weights = [torch.randn_like(level) for level in plain]
    torch.autograd.backward(fused + plain, weights + weights)
    for ours, theirs in zip(model.model[:-1].parameters(), twin.model[:-1].parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 5e-3 * theirs.grad.norm()
