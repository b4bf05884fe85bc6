import random

import pytest
import torch

from gridsight import padding
from gridsight.model import fused
from gridsight.model.cpu import convolution, image_blocks, product
from gridsight.model.cpu.compiling import Kernel
from gridsight.model.cpu.convolution import Plan, choose_plan, follow
from gridsight.model.cpu.norm import sigmoid
from gridsight.model.cpu.tracing import Array


@pytest.fixture(params=[1, 2, 7])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def assert_equals_twin(layer, x, convolve):
    ours = convolve(x, layer.weight)
    exact = fused.convolve_plain(layer, x.double(), layer.weight.double())
    given = torch.randn(exact.shape)
    results = [(y, *torch.autograd.grad(y, (x, layer.weight), given.to(y.dtype))) for y in (ours, exact)]
    for result, twin in zip(*results, strict=True):
        assert result.shape == twin.shape
        assert (result - twin).abs().max() < 1e-4 * twin.abs().max()


def random_input(draw, channels, least_side=1):
    """Contiguous, channels-last, or some of a wider map's channels."""
    shape = draw.randint(1, 3), channels + 16, *(draw.randint(least_side, 23) for _ in range(2))
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)[:, 16:]
    return draw.choice([x, x.contiguous(), x.contiguous(memory_format=torch.channels_last)]).requires_grad_()


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("stride", [1, 2])
def test_tiled_convolution_equals_its_twin(tile, stride, threads):
    draw = random.Random(f"{tile} {stride} {threads}")
    torch.manual_seed(0)
    for _ in range(8):
        channels, width = draw.choices([16, 32, 48, 112, 144, 272], k=2)
        before, after = draw.choices([0, 1], k=2)
        layer = padding.Conv2d(channels, width, 3, stride, [(before, after)] * 2, bias=False)
        x = random_input(draw, channels, least_side=3 - before - after)
        plan = Plan(layer(x).shape[2:], stride, before, tile)
        assert_equals_twin(layer, x, lambda *operands, plan=plan: follow(plan, *operands))


def test_pointwise_convolution_equals_its_twin(threads):
    draw = random.Random(threads)
    torch.manual_seed(0)
    for _ in range(20):
        channels, width = draw.choices([16, 32, 48, 112, 144, 656], k=2)
        layer, x = padding.Conv2d(channels, width, 1, bias=False), random_input(draw, channels)
        assert_equals_twin(layer, x, lambda x, weight: follow(Plan(x.shape[2:]), x, weight))


@pytest.mark.parametrize("rule", ["centered", "same", "same_lower", "valid", "causal", ((1, 0), (0, 1))])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": 3},
        {"kernel_size": 3, "stride": 2},
        {"kernel_size": 3, "stride": (1, 2)},
        {"kernel_size": 3, "dilation": 2},
        {"kernel_size": 3, "groups": 2},
        {"kernel_size": 3, "padding_mode": "reflect"},
        {"kernel_size": 5},
        {"kernel_size": 3, "out_channels": 24},
    ],
)
def test_any_layer_is_convolved_as_it_convolves_itself(rule, options):
    torch.manual_seed(0)
    layer = padding.Conv2d(
        **{"in_channels": 32, "out_channels": 16, "padding": rule, "bias": False} | options
    )
    for size in ((64, 48), (63, 48), (63, 49)):
        x = torch.randn(2, 32, *size, requires_grad=True)
        assert_equals_twin(layer, x, lambda *operands: convolution.convolve(layer, *operands))


def test_a_layer_with_too_little_work_for_each_thread_is_left_to_torch():
    for kernel, tile in ((3, 4), (1, 0)):
        layer = (16, 64, 20, 20), (64, 64, kernel, kernel), (1, 1), (kernel // 2,) * 2
        assert choose_plan(*layer, threads=2) == Plan((20, 20), 1, kernel // 2, tile)
        assert choose_plan(*layer, threads=128) is None


@pytest.mark.parametrize("kernel", [1, 3])
def test_equal_inputs_give_equal_bits(kernel, threads):
    layer = padding.Conv2d(16, 32, kernel, padding="centered", bias=False)
    x = torch.randn(8, 16, 80, 80, requires_grad=True)

    def run():
        y = convolution.convolve(layer, x, layer.weight)
        return y, *torch.autograd.grad(y, (x, layer.weight), y)

    torch.testing.assert_close(run(), run(), atol=0, rtol=0)


@pytest.mark.parametrize("widths", [(1,), (4, 2, 1)])
def test_the_product_for_either_kind_of_processor(widths, monkeypatch):
    def multiply(code, left: Array, right: Array, out: Array):
        matrices = (product.Matrix(each[0], each.strides[0]) for each in (right, out))
        product.multiply(product.left_rows(left[0], left.strides[0]), *matrices, *left.shape, out.shape[1], 1)

    monkeypatch.setattr(product, "panels_at_once", lambda: widths)
    kernel = Kernel(multiply)
    for rows in range(1, 21):
        left, right, out = (
            torch.randn(rows, 40 * rows),
            torch.randn(40 * rows, 112),
            torch.ones(rows + 1, 112),
        )
        kernel(1, left=left, right=right, out=out)
        torch.testing.assert_close(out[:-1], left @ right + 1, atol=1e-3, rtol=0)
        assert (out[-1] == 1).all()


def test_sigmoid():
    def apply(code, x: Array):
        x[code.task].store(sigmoid(x[code.task].load()))

    x = torch.cat((torch.linspace(-100, 100, 16 * 999 - 3), torch.tensor([torch.inf, -torch.inf, torch.nan])))
    exact, kernel = x.double().sigmoid().float(), Kernel(apply)
    kernel(999, x=x.view(-1, 16))
    torch.testing.assert_close(x, exact, atol=2e-7, rtol=0, equal_nan=True)
    with pytest.raises(TypeError, match="must be float32"):
        kernel(999, x=x.half().view(-1, 16))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_image_blocks_equal_their_twin(layout):
    images = torch.rand(3, 3, 6, 10).contiguous(memory_format=layout)
    assert torch.equal(image_blocks.to_blocks(images), fused.to_blocks(images))
