import pytest
import torch

from gridsight.model.blocks import SPPF, Style
from gridsight.model.fused import BlockKernels
from gridsight.training.kernels import choose_kernels


def both_ways(out, inputs):
    # Small whole numbers, so that sums are exact in any order.
    given = torch.arange(out.numel(), device=out.device).remainder(7).view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, given)


@pytest.mark.parametrize(("shape", "kernel"), [((2, 16, 7, 6), 5), ((1, 70, 2, 3), 3), ((1, 8, 1, 1), 5)])
def test_pools_equal_their_twin_even_among_ties(device, shape, kernel):
    torch.manual_seed(0)
    block = SPPF(Style("centered", ("SiLU", None)), 8, 8, kernel)
    x = torch.randint(-20, 0, shape, device=device).float()
    x[0, 1, 0, 0] = torch.nan
    x.requires_grad_()
    ours, twin = (
        both_ways(kernels.pool_and_join(block, x), [x])
        for kernels in (choose_kernels("triton", device).blocks, BlockKernels())
    )
    torch.testing.assert_close(ours, twin, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(2, 16, 5, 3), (1, 70, 1, 2)])
def test_adding_an_upsampled_map_equals_its_twin(device, shape):
    torch.manual_seed(0)
    images, channels, height, width = shape
    fine = torch.randn(images, channels, 2 * height, 2 * width, device=device, requires_grad=True)
    coarse = torch.randn(shape, device=device, requires_grad=True)
    ours, twin = (
        both_ways(kernels.add_upsampled(fine.clone(), coarse), [fine, coarse])
        for kernels in (choose_kernels("triton", device).blocks, BlockKernels())
    )
    torch.testing.assert_close(ours, twin, atol=0, rtol=0)
