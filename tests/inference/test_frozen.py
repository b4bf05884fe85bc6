import pytest
import torch

from gridsight.inference.frozen import FrozenConv
from gridsight.model.blocks import Conv, Style


@pytest.mark.parametrize(
    ("width", "stride", "winograd"), [(96, 1, True), (96, 2, False), (192, 2, True), (100, 1, False)]
)
def test_a_large_layer_gives_the_blocks_result_whichever_kernel_it_takes(width, stride, winograd):
    torch.manual_seed(0)
    block = Conv(Style("centered", ("SiLU", None)), width, width, 3, stride).eval()
    x, before = torch.randn(1, width, 80, 72), block.conv.weight.clone()
    block.bn.running_mean.normal_()
    frozen = FrozenConv(block, torch.float32)
    with torch.inference_mode():
        torch.testing.assert_close(frozen(x), block(x), atol=1e-4, rtol=0)
    assert (frozen.packed is None) == winograd
    assert torch.equal(block.conv.weight, before)
