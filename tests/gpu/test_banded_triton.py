import pytest
import torch

from gridsight import padding
from gridsight.training.kernels import choose_kernels
from tests.gpu.test_norm_triton import assert_near


@pytest.fixture
def convolve(device):
    from gridsight.model import banded_triton

    if not banded_triton.suits(device):
        pytest.skip("this GPU leaves all convolutions to cuDNN")
    return choose_kernels("triton", device).blocks.convolve


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "stride", "rule", "size"),
    [
        (3, 16, 6, 2, "centered", (36, 72)),
        (3, 48, 6, 2, "same", (6, 24)),
        (16, 32, 3, 2, "centered", (19, 37)),
        (16, 32, 3, 2, "same", (10, 12)),
        (16, 16, 3, 1, "centered", (17, 21)),
        (32, 32, 3, 1, "centered", (9, 7)),
        (32, 64, 3, 2, "centered", (8, 18)),
        (8, 24, 5, 1, "same", (1, 3)),
    ],
)
def test_a_narrow_convolution_equals_its_twin(device, convolve, inputs, outputs, kernel, stride, rule, size):
    torch.manual_seed(0)
    layer = padding.Conv2d(inputs, outputs, kernel, stride, rule, bias=False)
    layer = layer.half().float().to(device, memory_format=torch.channels_last)
    x = torch.randn(2, inputs, *size, device=device).half().requires_grad_(inputs > 3 and kernel < 5)
    wanted = [layer.weight, x][: 1 + x.requires_grad]
    ours, theirs = (
        convolve(layer, x, layer.weight),
        layer._conv_forward(x.double(), layer.weight.double(), None),
    )
    assert "Banded" in ours.grad_fn.name()
    given = torch.randn_like(ours)
    assert_near([ours], [theirs], 1e-3)
    gradients = [torch.autograd.grad(out, wanted, given.to(out.dtype)) for out in (ours, theirs)]
    assert_near(*gradients, 1e-3)


@pytest.mark.parametrize(
    ("inputs", "kernel", "groups", "width"), [(64, 3, 1, 8), (16, 3, 2, 8), (3, 3, 1, 5)]
)
def test_other_convolutions_are_left_to_pytorch(device, convolve, inputs, kernel, groups, width):
    layer = padding.Conv2d(inputs, 16, kernel, 1, "same", groups=groups, bias=False).to(device).half()
    x = torch.randn(1, inputs, 4, width, device=device).half()
    assert torch.equal(convolve(layer, x, layer.weight), layer(x))
