import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from gridsight.model import Detector, load_spec
from gridsight.model.blocks import batch_norm
from gridsight.model.fused import fused_blocks, to_blocks
from gridsight.model.norm_silu import Branch, forgetting_large_maps, norm_silu
from gridsight.training.kernels import choose_kernels
from tests.model.test_fused import random_norm

# Half precision rounds each output once. The interpreter cuts bfloat16 off, which costs twice as much.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize(
    ("shape", "dtype", "programs"),  # with few programs, each sums several tiles
    [
        ((2, 16, 23, 15), torch.bfloat16, 2),
        ((2, 32, 9, 11), torch.float16, 1024),
        ((1, 128, 7, 5), torch.bfloat16, 1024),
        ((1, 48, 13, 11), torch.float32, 2),
        ((3, 5, 7, 3), torch.float32, 1024),
        ((2, 1, 3, 3), torch.float32, 1024),
    ],
)
def test_norm_silu_equals_its_twin(device, shape, dtype, programs, monkeypatch):
    kernels = choose_kernels("triton", device).blocks.norm
    monkeypatch.setattr("gridsight.model.norm_silu_triton.SUMMING_PROGRAMS", programs)
    torch.manual_seed(0)
    batch, channels, *size = shape
    both = (torch.randn(batch, 2 * channels, *size) * 2 + 5).to(
        device, dtype, memory_format=torch.channels_last
    )
    both, shortcut = both.requires_grad_(), torch.randn(shape).to(device, dtype).requires_grad_()
    norms = torch.nn.ModuleList([random_norm(channels), random_norm(channels)]).to(device)
    twins = copy.deepcopy(norms).double()
    first, second = both.chunk(2, 1)
    fused = norm_silu(kernels, Branch(first, norms[0], shortcut), Branch(second, norms[1]))
    plain = torch.cat((shortcut + F.silu(twins[0](first.double())), F.silu(twins[1](second.double()))), 1)
    assert fused.dtype == dtype
    assert_near([fused], [plain], TOLERANCE[dtype])
    for norm, twin in zip(norms, twins, strict=True):
        assert_near((norm.running_mean, norm.running_var), (twin.running_mean, twin.running_var), 1e-5)
    weight = torch.randn_like(fused)
    ours = torch.autograd.grad(fused, [both, shortcut, *norms.parameters()], weight)
    theirs = torch.autograd.grad(plain, [both, shortcut, *twins.parameters()], weight.double())
    assert_near(ours[:2], theirs[:2], TOLERANCE[dtype])
    assert_near(ours[2:], theirs[2:], 1e-4)


def test_a_large_mean_keeps_its_variance_and_a_nan_its_channel(device):
    torch.manual_seed(0)
    x = torch.randn(2, 16, 9, 9, device=device) + 1000
    x[1, 3, 2, 2] = torch.nan
    result = norm_silu(choose_kernels("triton", device).blocks.norm, Branch(x, batch_norm(16).to(device)))
    expected = F.silu(batch_norm(16).to(device).double()(x.double())).float()
    torch.testing.assert_close(result, expected, atol=5e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("large", [False, True])
def test_a_large_map_is_forgotten_and_made_again_for_the_backward_pass(device, large, monkeypatch):
    monkeypatch.setattr("gridsight.model.norm_silu.REMADE_BYTES", 0 if large else 2**30)
    kernels = choose_kernels("triton", device).blocks.norm
    torch.manual_seed(0)
    x, shortcut, factor = (torch.randn(2, width, 5, 7, device=device) for width in (16, 16, 32))
    branches = Branch(x, random_norm(16).to(device), shortcut), Branch(-x, random_norm(16).to(device))
    with forgetting_large_maps():
        joined = norm_silu(kernels, *branches)
        total = (joined * factor.requires_grad_()).sum()
    expected, memory = joined.clone(), weakref.ref(joined.untyped_storage())
    del joined
    gc.collect()  # the interpreter holds its arguments in cycles
    assert (memory() is None) == large
    assert torch.equal(torch.autograd.grad(total, factor)[0], expected)


def test_image_blocks_equal_their_twin(device):
    from gridsight.model import fused_triton

    images = torch.rand(3, 3, 22, 34, device=device).bfloat16().contiguous(memory_format=torch.channels_last)
    ours, theirs = fused_triton.to_blocks(images), to_blocks(images)
    assert torch.equal(ours, theirs) and ours.is_contiguous(memory_format=torch.channels_last)


def test_equal_inputs_give_equal_bits(gpu):
    pytest.importorskip("triton")
    kernels, norm = choose_kernels("triton", gpu).blocks.norm, random_norm(64).to(gpu)
    x = torch.randn(16, 80, 80, 64, device=gpu).bfloat16().permute(0, 3, 1, 2).requires_grad_()

    def run():
        out = norm_silu(kernels, Branch(x, norm))
        return out, *torch.autograd.grad(out, [x, *norm.parameters()], x.detach().flip(0))

    torch.testing.assert_close(run(), run(), atol=0, rtol=0)


def test_the_fused_network_equals_the_plain_one(gpu, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    model = Detector(load_spec("n").changed(nc=2)).to(gpu, memory_format=torch.channels_last)
    twin, images = copy.deepcopy(model), torch.rand(3, 3, 128, 192, device=gpu)
    kernels = choose_kernels("triton", gpu)
    fused = model.features(images, fused_blocks(model, kernels.blocks))
    plain = twin.features(images)
    torch.testing.assert_close(fused, plain, atol=2e-3, rtol=1e-3)
    weights = [torch.randn_like(level) for level in plain]
    torch.autograd.backward(fused + plain, weights + weights)
    for ours, theirs in zip(model.model[:-1].parameters(), twin.model[:-1].parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 2e-2 * theirs.grad.norm()
