"""A 1x1 convolution. Activations are `[rows, C]` with adjacent channels, `C` a multiple of 16."""

import torch
from torch import Tensor

from gridsight.model.cpu.compiling import Kernel
from gridsight.model.cpu.product import Matrix, in_panels, left_columns, left_rows, multiply, right_panels
from gridsight.model.cpu.tracing import Array, Code, Value

BLOCK_ROWS = 96
BLOCK_WEIGHTS = 2**14  # a layer with fewer takes as many more rows at a time
ROWS_A_SUM = 768  # below this, adding up the tasks' weight gradients costs more than even shares gain
MOST_TASKS_A_THREAD = 8


def _multiply_block(code: Code, x: Array, panels: Array, out: Array, block: Value) -> None:
    (rows, channels), width, row = x.shape, out.shape[1], code.task * block
    matrices = left_rows(x[row], x.strides[0]), right_panels(panels[0], channels), Matrix(out[row], width)
    multiply(*matrices, (rows - row).at_most(block), channels, width)


_forward = Kernel(_multiply_block)


def forward(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """`out = x @ weight.T`."""
    rows, threads = x.shape[0], torch.get_num_threads()
    block = min(BLOCK_ROWS * max(1, BLOCK_WEIGHTS // weight.numel()), -(-rows // threads))
    _forward(-(-rows // block), x=x, panels=in_panels(weight), out=out, block=block)


def _both_gradients(
    code: Code, x: Array, weight: Array, given: Array, x_gradient: Array, sums: Array
) -> None:
    """Both are made of a block while it is in the cache."""
    (first, end), (width, channels) = code.share(x.shape[0]), weight.shape
    weights, total = Matrix(weight[0], channels), Matrix(sums[code.task], channels)
    for row in code.range(first, end, BLOCK_ROWS):
        count, gradient = (end - row).at_most(BLOCK_ROWS), (given[row], given.strides[0])
        multiply(left_rows(*gradient), weights, Matrix(x_gradient[row], channels), count, width, channels)
        inputs = Matrix(x[row], x.strides[0])
        multiply(left_columns(*gradient), inputs, total, width, count, channels, add=row - first)


_backward = Kernel(_both_gradients)


def backward(x: Tensor, weight: Tensor, given: Tensor, x_gradient: Tensor) -> Tensor:
    """Fill `x_gradient` from the output's gradient, `given`, and return the weight's."""
    rows, threads = x.shape[0], torch.get_num_threads()
    tasks = min(threads * min(max(rows // (threads * ROWS_A_SUM), 1), MOST_TASKS_A_THREAD), rows)
    sums = x.new_empty(tasks, *weight.shape)
    _backward(tasks, x=x, weight=weight.contiguous(), given=given, x_gradient=x_gradient, sums=sums)
    return sums.sum(0)
