import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gridsight import InputError, padding

NUMPY_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@st.composite
def shapes_and_pairs(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=5))
    pairs = []
    for size in shape[-draw(st.integers(1, len(shape))) :]:
        before = draw(st.integers(1 - size, 11 if len(shape) < 4 else 5))
        pairs.append((before, draw(st.integers(1 - size - min(before, 0), 11 if len(shape) < 4 else 5))))
    return shape, pairs


@pytest.mark.parametrize("mode", NUMPY_MODES)
@given(case=shapes_and_pairs(), dtype=st.sampled_from(["float32", "float32", "uint8", "int64"]))
def test_equals_numpy_after_cropping(mode, case, dtype):
    shape, pairs = case
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    every = [(0, 0)] * (len(shape) - len(pairs)) + pairs
    cropped = x[tuple(slice(max(-b, 0), n - max(-a, 0)) for n, (b, a) in zip(shape, every, strict=True))]
    fill = {"constant_values": 7} if mode == "constant" else {}
    expected = np.pad(cropped, np.maximum(every, 0), NUMPY_MODES[mode], **fill)
    got = padding.pad(torch.from_numpy(x), padding.Padding(tuple(pairs)).torch, mode, *fill.values())
    np.testing.assert_array_equal(got.numpy(), expected, strict=True)
    assert not np.shares_memory(got.numpy(), x)


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.uint16, torch.half, torch.bfloat16, torch.cfloat]
)
def test_any_dtype(mode, dtype):
    x = torch.eye(3)[None]
    got = padding.pad(x.to(dtype), [1, 2, 0, 1], mode)
    assert got.dtype == dtype
    assert got.tolist() == padding.pad(x, [1, 2, 0, 1], mode).to(dtype).tolist()


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize("amounts", [[1, 2, 0, 1], [7, -1, 4, 9]])
def test_gradients_and_layout(mode, amounts):
    x = torch.randn(1, 2, 3, 4, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: padding.pad(x, amounts, mode), x, fast_mode=True)
    got = padding.pad(x.contiguous(memory_format=torch.channels_last), amounts, mode)
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(got, padding.pad(x, amounts, mode))


@pytest.mark.parametrize(
    ("shape", "padded"),
    [
        ((3,), (5,)),
        ((3, 4), (5, 6)),
        ((2, 3, 4), (2, 5, 6)),
        ((1, 2, 3, 4), (1, 2, 5, 6)),
        ((1, 2, 3, 4, 5), (1, 2, 5, 6, 7)),
    ],
)
def test_an_integer_pads_the_picture(shape, padded):
    assert padding.pad(torch.ones(shape), 1).shape == padded


def test_takes_a_plan_and_an_exact_large_value():
    assert padding.pad(torch.tensor([1, 2]), padding.plan(2, 2), value=2**62 + 1).tolist() == [
        1,
        2,
        2**62 + 1,
    ]


def test_an_empty_batch():
    assert padding.pad(torch.ones(0, 2, 3, 3), 1, "reflect").shape == (0, 2, 5, 5)


def test_torch_fx_records_one_call():
    traced = torch.fx.symbolic_trace(lambda x: padding.pad(x, [5, 0], "reflect"))
    assert traced(torch.arange(3)).tolist() == [1, 0, 1, 2, 1, 0, 1, 2]


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (torch.ones(3), ([1, 1], "wrap"), "no fill mode 'wrap'"),
        (torch.ones(3), ([1, 1, 1],), "two amounts for each axis"),
        (torch.ones(3), ([1, 1, 1, 1],), "cover 2 axes, but the tensor has 1"),
        (torch.ones(3), ([1.5, 1],), "whole number"),
        (torch.ones(3), ([-2, -2],), "Cannot crop 4 cells"),
        (torch.ones(3), (1, "reflect", 5), "belongs to the mode 'constant'"),
        (torch.ones(0), (1, "circular"), "no cells to copy"),
        (torch.ones(3, dtype=torch.uint8), (1, "constant", -1), "does not fit torch.uint8"),
        (torch.ones(3, dtype=torch.int32), (1, "constant", float("nan")), "does not fit torch.int32"),
        (np.ones(3), (1,), "takes a torch tensor, not ndarray"),
    ],
)
def test_bad_arguments(x, arguments, message):
    with pytest.raises(InputError, match=message):
        padding.pad(x, *arguments)
